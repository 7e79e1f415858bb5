"""Right answers under a constraint, against those without one and those of another commit.

Decoding is greedy. An answer without a constraint is read generously: its first JSON object counts,
whatever text or other keys come with it. Under one, a second call makes an answer wrong.
All traffic stays on loopback.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from openai import OpenAI

from benchmarks import baseline, processes
from benchmarks.answer_cases import CALLS, EXTRACTIONS, TOOLS, Call, Extraction
from octavo_scheduler.config import DEFAULT_MODEL

SETTINGS = {"model": "model", "temperature": 0, "max_tokens": 160}


def first_object(text: str) -> object:
    for start in (index for index, char in enumerate(text) if char == "{"):
        with suppress(ValueError):
            return json.JSONDecoder().raw_decode(text, start)[0]
    return None


def is_right(found: object, right: object) -> bool:
    """Ignores the case of strings, and keys that the right answer lacks."""
    if isinstance(right, dict):
        return isinstance(found, dict) and all(is_right(found.get(k), v) for k, v in right.items())
    if isinstance(right, list):
        is_as_long = isinstance(found, list) and len(found) == len(right)
        return is_as_long and all(map(is_right, found, right))
    if isinstance(right, str):
        return isinstance(found, str) and found.casefold() == right.casefold()
    return found == right and isinstance(found, bool) == isinstance(right, bool)


def extract(client: OpenAI, is_constrained: bool, case: Extraction, **more: object) -> object:
    messages = [{"role": "user", "content": f"{case.text}\n\n{case.instruction}".strip()}]
    constraint = {"type": "json_schema", "json_schema": {"name": "answer", "schema": case.schema}}
    options = {"response_format": constraint} if is_constrained else {}
    reply = client.chat.completions.create(messages=messages, **options, **more, **SETTINGS)
    return first_object(reply.choices[0].message.content)


def undescribed(case: Extraction) -> Extraction:
    def kept(value: dict) -> dict:
        return {k: v for k, v in value.items() if k != "description" or not isinstance(v, str)}

    return case._replace(schema=json.loads(json.dumps(case.schema), object_hook=kept))


def post(client: OpenAI, path: str, body: dict) -> dict:
    return client.post(str(client.base_url.join(path)), body=body, cast_to=object)


def call(client: OpenAI, is_constrained: bool, case: Call) -> object:
    """A chat with tools may always be constrained, so a free call completes that chat's tokens."""
    chat = {"messages": [{"role": "user", "content": case.text}], "tools": TOOLS}
    chat["tool_choice"] = "required"
    if not is_constrained:
        prompt = post(client, "/tokenize", chat)["tokens"]
        reply = post(client, "/v1/completions", {"prompt": prompt} | SETTINGS)
        return first_object(reply["choices"][0]["text"])
    calls = client.chat.completions.create(**chat, **SETTINGS).choices[0].message.tool_calls
    function = calls[0].function if len(calls or ()) == 1 else None
    return function and {"name": function.name, "arguments": first_object(function.arguments)}


def marks(answer: Callable, cases: list) -> list[bool]:
    with ThreadPoolExecutor(40) as pool:
        return list(map(is_right, pool.map(answer, cases), [case.right for case in cases]))


@contextmanager
def serving(model: str, python: Path | None = None) -> Iterator[OpenAI]:
    options = {"kv_cache_size": "1GiB", "served_model_name": SETTINGS["model"]}
    with processes.octavo("serve", model, python=python, **options) as server:
        address = server.events("ready")[0]["http"]
        yield OpenAI(base_url=f"http://{address}/v1", api_key="unused", timeout=3600)


def report(name: str, client: OpenAI, is_constrained: bool) -> None:
    extractions = sum(marks(partial(extract, client, is_constrained), EXTRACTIONS))
    calls = sum(marks(partial(call, client, is_constrained), CALLS))
    print(
        f"{name}: {extractions + calls} right, which is {extractions} of {len(EXTRACTIONS)} "
        f"extractions and {calls} of {len(CALLS)} calls",
        flush=True,
    )


def report_variants(client: OpenAI) -> None:
    """The choices behind the defaults, on the extractions alone."""
    constrained = partial(extract, client, True)
    one_line = {"structured_outputs": {"disable_any_whitespace": True}}
    variants = {
        "on one line": partial(constrained, extra_body=one_line),
        "no descriptions": lambda case: constrained(undescribed(case)),
        "no instruction": lambda case: constrained(case._replace(instruction="")),
        "neither": lambda case: constrained(undescribed(case)._replace(instruction="")),
    }
    for name, answer in variants.items():
        print(f"{name}: {sum(marks(answer, EXTRACTIONS))} of {len(EXTRACTIONS)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--against", metavar="COMMIT", help="also run that commit, constrained")
    parser.add_argument("--variants", action="store_true", help="also try other styles and prompts")
    options = parser.parse_args()
    with serving(options.model) as client:
        report("constrained", client, True)
        report("unconstrained", client, False)
        if options.variants:
            report_variants(client)
    if options.against:
        with serving(options.model, baseline.python_of(options.against)) as client:
            report(f"constrained, at {options.against}", client, True)


if __name__ == "__main__":
    main()
