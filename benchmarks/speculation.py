"""Times speculation on real text, against the same server without it, and against llama.cpp."""

import argparse
import json
import time
import urllib.request
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmarks import engines
from benchmarks.real_text import COPY_OR_EDIT, OPEN_CHAT
from octavo import Client

SMALL, MEDIUM, LARGE = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
VARIANTS = {  # the options of each server
    "octavo:off": {},
    "octavo:ngram": {"speculation": "ngram"},
    "octavo:draft": {"speculation": "draft", "draft_model": SMALL},
    "octavo:draft-16-bit": {
        "speculation": "draft",
        "draft_model": SMALL,
        "draft_quantization": "none",
    },
    "octavo:draft-Q4_K_M": {"speculation": "draft", "draft_model": "Q4_K_M"},
    "llama.cpp:off": None,
    "llama.cpp:draft": None,
}


class Case(NamedTuple):
    model: str
    prompts: Sequence[str]
    variants: Sequence[str]
    temperature: float = 0
    max_tokens: int = 200
    streams: int = 1


NGRAM = ("octavo:off", "octavo:ngram")
# All of a case's servers run at once, and these five take about 20 GB.
DRAFT = ("octavo:off", "octavo:draft", "octavo:draft-16-bit", "llama.cpp:off", "llama.cpp:draft")
CASES = {
    "edit": Case(MEDIUM, COPY_OR_EDIT, NGRAM, max_tokens=300),
    "draft": Case(LARGE, OPEN_CHAT[:6], DRAFT, max_tokens=256),
    "draft-sampled": Case(LARGE, OPEN_CHAT[:6], DRAFT, temperature=0.7, max_tokens=256),
    "draft-32": Case(LARGE, OPEN_CHAT, DRAFT[:2], max_tokens=64, streams=32),
    "chat": Case(SMALL, OPEN_CHAT[:12], NGRAM),
    "chat-sampled": Case(SMALL, OPEN_CHAT[:12], NGRAM, temperature=0.7),
    "chat-32": Case(SMALL, OPEN_CHAT, NGRAM, streams=32),
    "chat-32-sampled": Case(SMALL, OPEN_CHAT, NGRAM, temperature=0.7, streams=32),
}


class Answer(NamedTuple):
    content: object  # all that speculation must leave as it is
    tokens: int
    drafted: int
    accepted: int


Engine = Callable[[str, int], Answer]  # takes a prompt and a seed


@contextmanager
def octavo(case: Case, options: dict[str, str]) -> Iterator[Engine]:
    if (weights := options.get("draft_model")) in engines.GGUF_TYPES:
        options = options | {"draft_model": engines.gguf_file(SMALL, weights)}
    with (
        engines.serving(case.model, kv_cache_size="2GiB", **options) as address,
        Client(address) as client,
    ):

        def engine(prompt: str, seed: int) -> Answer:
            reply = client.chat(
                prompt,
                temperature=case.temperature,
                max_tokens=case.max_tokens,
                seed=seed,
                cache_salt=uuid.uuid4().hex,
            )
            usage = reply.usage
            counts = usage.completion_tokens, usage.draft_tokens, usage.accepted_draft_tokens
            return Answer(reply.choices, *counts)

        yield engine


@contextmanager
def llama_cpp(case: Case, drafts: bool) -> Iterator[Engine]:
    """With F16 weights, which are its fastest of 16 bits, and its default depth."""
    options = ["--spec-type", "draft-simple", "-md", engines.gguf_file(SMALL, "F16")] * drafts
    file = engines.gguf_file(case.model, "F16")
    with engines.llama_server(file, case.streams, "-c", 2048, *options) as url:

        def engine(prompt: str, seed: int) -> Answer:
            body = {"messages": [{"role": "user", "content": prompt}], "cache_prompt": False}
            body |= {"temperature": case.temperature, "max_tokens": case.max_tokens, "seed": seed}
            body |= {"top_k": 0, "top_p": 1, "min_p": 0}  # as Octavo samples
            call = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
            with urllib.request.urlopen(call) as response:
                reply = json.load(response)
            counts = (reply["timings"].get(name, 0) for name in ("draft_n", "draft_n_accepted"))
            return Answer(reply["choices"], reply["usage"]["completion_tokens"], *counts)

        yield engine


def report(name: str, case: Case, repeats: int) -> None:
    """The servers take each prompt in turn, or each batch of them, so drift falls on all alike."""
    seconds: dict[str, list[float]] = defaultdict(list)
    answers: dict[str, list[Answer]] = defaultdict(list)
    with ExitStack() as stack, ThreadPoolExecutor(case.streams) as pool:
        running = {
            variant: stack.enter_context(
                llama_cpp(case, variant.endswith("draft"))
                if VARIANTS[variant] is None
                else octavo(case, VARIANTS[variant])
            )
            for variant in case.variants
        }
        for engine in running.values():
            engine("Say hello.", 0)
        prompts = [*case.prompts] * repeats
        for first in range(0, len(prompts), case.streams):
            seeds = range(first, first + case.streams)
            for variant in list(running)[:: -1 if first // case.streams % 2 else 1]:
                began = time.perf_counter()
                answers[variant] += pool.map(running[variant], [prompts[i] for i in seeds], seeds)
                seconds[variant].append(time.perf_counter() - began)

    print(f"{name}, {case.model}; the time includes the prompts")
    for variant in case.variants:
        off = f"{variant.partition(':')[0]}:off"
        totals = Counter()
        for answer in answers[variant]:
            totals.update(tokens=answer.tokens, drafted=answer.drafted, accepted=answer.accepted)
        rate, off_rate = (
            sum(answer.tokens for answer in answers[each]) / sum(seconds[each])
            for each in (variant, off)
        )
        num_same = sum(
            a.content == b.content for a, b in zip(answers[variant], answers[off], strict=True)
        )
        print(
            f"  {variant:18}{rate:7.1f} tokens/s, {rate / off_rate:.3f} x; "
            f"{totals['tokens']} tokens, "
            f"{totals['accepted']} of {totals['drafted']} drafted ones accepted; "
            f"{num_same} of {len(prompts)} answers as without"
        )
        if variant.startswith("octavo") and variant != off:
            assert num_same == len(prompts), "speculation changed an answer"
            ratios = (f"{a / b:.2f}" for a, b in zip(seconds[off], seconds[variant], strict=True))
            print(f"  {'':18}each turn: {' '.join(ratios)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help="in place of a case's own")
    parser.add_argument("--model", help="in place of a case's own")
    parser.add_argument("--repeats", type=int, default=1, help="each has other seeds")
    options = parser.parse_args()
    for name in options.cases:
        case = CASES[name]
        variants = options.variants or case.variants
        baselines = (f"{variant.partition(':')[0]}:off" for variant in variants)
        variants = list(dict.fromkeys([*baselines, *variants]))
        report(
            name,
            case._replace(model=options.model or case.model, variants=variants),
            options.repeats,
        )


if __name__ == "__main__":
    main()
