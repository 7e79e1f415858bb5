"""Runs in the peers' environment: `run_openvino.py FOLDER default|float32`.

It prints the precision that it computes in. It then reads a load from each line, and prints its
seconds.
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

scheduling = genai.SchedulerConfig()
scheduling.cache_size = 2  # GB
scheduling.max_num_batched_tokens = 512
scheduling.enable_prefix_caching = True
# By default it quantises the cache and the activations, and computes in bfloat16 where it can.
float32 = {
    "KV_CACHE_PRECISION": "f16",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "INFERENCE_PRECISION_HINT": "f32",
}
properties = float32 if sys.argv[2] == "float32" else {}
pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduling, "CPU", properties)
core = openvino.Core()
compute, cache = (
    properties.get(name) or core.get_property("CPU", name).get_type_name()
    for name in ("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION")
)
print(f"compute {compute}, cache {cache}", flush=True)

for line in sys.stdin:
    prompts, lengths = zip(*json.loads(line), strict=True)
    inputs = [openvino.Tensor(np.array(prompt, np.int64)[None]) for prompt in prompts]
    settings = [genai.GenerationConfig(max_new_tokens=n, ignore_eos=True) for n in lengths]
    start = time.perf_counter()
    answers = pipeline.generate(inputs, settings)
    print(time.perf_counter() - start, flush=True)
    assert tuple(len(answer.m_generation_ids[0]) for answer in answers) == lengths
