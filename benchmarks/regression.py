"""Compares this checkout with another commit on the real model: its answers, and its speed."""

import argparse
import random
import statistics
from contextlib import ExitStack

from benchmarks import baseline, engines, processes
from octavo import Client
from octavo.bench import servers
from octavo.bench.loads import LOADS

QUESTIONS = ["Name three rivers.", "Count from one to twenty.", "Écris un poème sur l'été. 🙂"]
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9, "n": 3, "stop": ["\n", " the"], "min_tokens": 4},
    {"temperature": 1.2, "top_k": 40, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "n": 2},
    {"temperature": 0.7, "logit_bias": {2: 9, 282: 3}, "presence_penalty": 1, "min_tokens": 9},
    {"beam_width": 3, "n": 2, "prompt_logprobs": True},
]


def answers(address: str) -> list:
    """Tokens, text, logprobs and usage, for every question with every set of options."""
    found = []
    with Client(address) as client:
        for question in QUESTIONS:
            for options in OPTIONS:
                seed = {} if "beam_width" in options else {"seed": 1}
                shared = {"max_tokens": 40, "logprobs": True, "top_logprobs": 3}
                reply = client.chat(question, cache_salt=str(len(found)), **shared | seed | options)
                found.append((reply.choices, reply.prompt_logprobs, reply.usage))
    return found


def tokens(answer: tuple) -> list[list[int]]:
    return [choice.token_ids for choice in answer[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--loads", nargs="*", choices=LOADS, default=["single", "chat"])
    parser.add_argument("--seconds", type=float, default=120, help="for each load, at least")
    parser.add_argument("--stream", action="store_true", help="time streams, not whole answers")
    parser.add_argument("--instruction-set", default="auto", help="for both commits")
    options = parser.parse_args()
    settings = {"kv_cache_size": "1GiB", "instruction_set": options.instruction_set}
    with ExitStack() as stack:
        addresses = []
        for python in (None, baseline.python_of(options.commit)):
            server = processes.octavo("serve", python=python, **settings)
            addresses.append(stack.enter_context(server).events("ready")[0]["grpc"])
        ours, theirs = map(answers, addresses)
        same = sum(a == b for a, b in zip(ours, theirs, strict=True))
        same_tokens = sum(tokens(a) == tokens(b) for a, b in zip(ours, theirs, strict=True))
        print(
            f"of {len(ours)} answers, {same_tokens} have the same tokens, and {same} the same bits"
        )

        rng = random.Random(0)
        for name in options.loads:
            pairs = []
            while sum(map(sum, pairs)) < options.seconds or len(pairs) % 2:
                jobs = LOADS[name].jobs(rng)
                seconds = {
                    address: engines.seconds_of(
                        engines.run(servers.octavo(address), jobs, stream=options.stream)
                    )
                    for address in addresses[:: -1 if len(pairs) % 2 else 1]  # each goes first
                }
                pairs.append([seconds[address] for address in addresses])
            ratios = sorted(theirs / ours for ours, theirs in pairs)
            print(
                f"{name}: {statistics.median(ratios):.3f} times the speed of {options.commit} "
                f"(the median of {len(ratios)} pairs, from {ratios[0]:.2f} to {ratios[-1]:.2f})",
                flush=True,
            )
    if same < len(ours):
        raise SystemExit("the answers differ")


if __name__ == "__main__":
    main()
