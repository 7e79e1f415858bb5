"""The memory profile on a real card, which this file needs to itself."""

import pytest
import torch

from octavo_common.protos.worker_pb2 import ToWorker
from octavo_worker.startup.warm_up import warm_up_steps
from tests.support import backends, checkpoints, in_process


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_busy_worker_fills_its_share_of_the_card_and_no_more(tmp_path, share):
    """The model is so wide that a step which the profile left out would take gigabytes."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    sizes = {"hidden_size": 128, "intermediate_size": 1 << 16, "num_hidden_layers": 8}
    sizes |= {"max_position_embeddings": 1 << 18}  # so that its sequences could fill any card
    folder = checkpoints.write_llama(tmp_path, dtype=torch.bfloat16, **heads, **sizes)
    options = backends.options("triton") | {"num_blocks": None, "kv_cache_dtype": "auto"}
    scheduler = {"max_num_batched_tokens": 8192, "speculation": "off"}
    worker = in_process.Worker(folder, scheduler=scheduler, gpu_memory_utilization=share, **options)
    try:
        for step in warm_up_steps(worker.rank.assignment, 1 << 18, num_groups=1):
            worker.ranks.start(ToWorker(step=step)).result()
        free, total = torch.cuda.mem_get_info()
        assert total - free == pytest.approx(share * total, abs=512 << 20)
    finally:
        worker.rank.release()
