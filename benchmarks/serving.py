"""Times Octavo through gRPC and transformers in turn; measures start-up and the worker's memory."""

import argparse
import os
import statistics
import time
from pathlib import Path

import grpc
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from benchmarks import loads
from octavo import launcher
from octavo.connection import open_channel
from octavo_common.protos import admin_pb2, admin_pb2_grpc, generation_pb2, generation_pb2_grpc
from octavo_scheduler.config import DEFAULT_MODEL

MB = 1e6
STATIC_BATCH = 8
WARM_UP = [loads.Job(list(range(1000, 1040)), 8)]


def time_octavo(channel: grpc.Channel, jobs: list[loads.Job]) -> float:
    generate = generation_pb2_grpc.GenerationServiceStub(channel).Generate
    requests = [
        generation_pb2.GenerateRequest(
            token_ids={"ids": job.prompt},
            sampling={"temperature": 0},
            stopping={"max_tokens": job.max_tokens, "ignore_eos": True},
        )
        for job in jobs
    ]
    start = time.perf_counter()
    calls = [generate.future(request, timeout=1800) for request in requests]
    tokens = sum(call.result().usage.completion_tokens for call in calls)
    assert tokens == sum(job.max_tokens for job in jobs)
    return tokens / (time.perf_counter() - start)


def time_transformers(model: torch.nn.Module, jobs: list[loads.Job]) -> float:
    """Static batches: each is padded to its longest prompt and runs to its longest answer."""
    start = time.perf_counter()
    for first in range(0, len(jobs), STATIC_BATCH):
        batch = jobs[first : first + STATIC_BATCH]
        prompts = [torch.tensor(job.prompt) for job in batch]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
        model.generate(
            ids,
            attention_mask=ids > 0,
            max_new_tokens=max(job.max_tokens for job in batch),
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
    return sum(job.max_tokens for job in jobs) / (time.perf_counter() - start)


def report_speed(source: str, names: list[str], repeats: int, baseline: bool) -> None:
    start = time.perf_counter()
    with (
        launcher.launch(launcher.private_options(source)) as server,
        open_channel(server.address) as channel,
    ):
        print(f"ready in {time.perf_counter() - start:.1f} s, on the {server.backend} back end")
        time_octavo(channel, WARM_UP)
        if baseline:
            model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
            time_transformers(model, WARM_UP)
        for name in names:
            ours, theirs = [], []
            for repeat in range(repeats):
                ours.append(time_octavo(channel, loads.jobs(name, repeat)))
                # Many requests take transformers a quarter of an hour, which evens out the noise.
                if baseline and (len(loads.LENGTHS[name]) == 1 or repeat == repeats // 2):
                    theirs.append(time_transformers(model, loads.jobs(name, repeat)))
            line = f"{name}: Octavo {describe(ours)}"
            if baseline:
                ratio = statistics.median(ours) / statistics.median(theirs)
                line += f", transformers {describe(theirs)}, ratio {ratio:.1f}"
            print(line, flush=True)


def describe(rates: list[float]) -> str:
    return f"{statistics.median(rates):.1f} tokens/s ({', '.join(f'{r:.1f}' for r in rates)})"


def report_memory(source: str, checkpoint_bytes: int) -> None:
    """The cache is small enough to fill, since pages never touched would flatter the figure."""
    cache_bytes = 180 << 20  # one sequence of SmolLM2-135M's full context
    options = launcher.private_options(source) | {"kv_cache_size": cache_bytes}
    with launcher.launch(options) as server, open_channel(server.address) as channel:
        service = generation_pb2_grpc.GenerationServiceStub(channel)

        def peak() -> str:
            stats = admin_pb2_grpc.AdminServiceStub(channel).GetStats(admin_pb2.GetStatsRequest())
            assert stats.num_preemptions, "the cache never filled"
            status = Path(f"/proc/{stats.workers[0].pid}/status").read_text()
            return f"{(int(status.split('VmHWM:')[1].split()[0]) * 1024 - cache_bytes) / MB:.0f} MB"

        time_octavo(channel, loads.jobs("chat"))
        print(f"checkpoint: {checkpoint_bytes / MB:.0f} MB")
        print(f"worker's peak memory beyond its KV cache, after chat: {peak()}")
        length = service.GetModel(generation_pb2.GetModelRequest()).max_model_len
        scoring = generation_pb2.GenerateRequest(
            token_ids={"ids": range(length)}, stopping={"max_tokens": 0}, prompt_logprobs=True
        )
        service.Generate(scoring, timeout=1800)
        print(f"and after the logprobs of a prompt of {length} tokens: {peak()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name")
    parser.add_argument("--loads", nargs="+", choices=loads.LENGTHS, default=list(loads.LENGTHS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-baseline", action="store_true", help="skip transformers")
    options = parser.parse_args()

    patterns = ["*.json", "*.txt", "model*.safetensors"]
    folder = Path(snapshot_download(options.model, allow_patterns=patterns))
    print(f"{options.model} on {os.cpu_count()} cores")
    report_speed(options.model, options.loads, options.repeats, not options.no_baseline)
    report_memory(options.model, sum(file.stat().st_size for file in folder.glob("*.safetensors")))


if __name__ == "__main__":
    main()
