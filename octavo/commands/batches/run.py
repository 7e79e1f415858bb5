"""Runs a file of prompts, and prints the answers or keeps them in a file."""

import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from octavo import batch
from octavo.client import Client
from octavo.commands import json_lines
from octavo.commands.batches import lines as batch_lines
from octavo.commands.batches import openai_format
from octavo.commands.batches.answers_file import AnswersFile, request_hash
from octavo.commands.batches.records import Record, record_of
from octavo.commands.batches.weights import BatchWeights
from octavo.commands.target import TargetConfig, adapter_option, connect, own_server
from octavo.errors import Error
from octavo.outages import Outage, Watch
from octavo.replies import ModelInfo, Reply
from octavo_common.errors import FatalError


class _Printer:
    """Prints records in the input's order."""

    def __init__(self, numbers: list[int]) -> None:
        self._due = numbers[::-1]
        self._early: dict[int, Record] = {}

    def add(self, record: Record) -> None:
        self._early[record["line"]] = record
        while self._due and self._due[-1] in self._early:
            self._print(self._due.pop())

    def close(self) -> None:
        """Prints the records that were waiting for an earlier line, which will never finish."""
        for number in sorted(self._early):
            self._print(number)

    def _print(self, number: int) -> None:
        print(json.dumps(record := self._early.pop(number)), flush=True)
        _report_error(record)


def run(
    source: Path,
    output: Path | None,
    target: TargetConfig,
    options: dict[str, Any],
    *,
    raw: bool,
    concurrency: int,
) -> None:
    """`options` are the defaults of every line. Raises at the end if any line has failed."""
    lines = dict(json_lines.parse(json_lines.read_text(source)))
    labels = {number: {"line": number, "id": batch_lines.id_of(v)} for number, v in lines.items()}
    with ExitStack() as stack:
        answers, kept = None, {}
        if output:
            flags = options | {"raw": raw or None}
            hashes = {number: request_hash(value, flags) for number, value in lines.items()}
            labels = {number: labels[number] | {"request_hash": hashes[number]} for number in lines}
            answers = stack.enter_context(closing(AnswersFile(output)))
            kept = answers.answers_to(hashes)
        sink = answers or stack.enter_context(closing(_Printer(list(lines))))
        missing = [number for number in lines if number not in kept]
        if kept:
            print(f"{output} has {len(kept)} of the {len(lines)} answers already.", file=sys.stderr)
        num_left = len(missing)
        num_failed = 0
        client, watch = _connect(target, stack)
        model = _model_info(client, watch)
        options = options | adapter_option(target, model)
        weights = BatchWeights(model, options.get("model"), kept.values())
        if answers:
            answers.begin(openai_format.completed(lines[n], options, kept.pop(n)) for n in [*kept])
        as_chat = model.has_chat_template and not raw
        warn = cache(lambda key: print(f"The key {key!r} is no option: ignored.", file=sys.stderr))
        work = [batch_lines.request_of(lines[n], options, as_chat, warn) for n in missing]
        finishing = batch.as_finished(
            client, watch, work, concurrency=concurrency, progress=sys.stderr.isatty()
        )
        try:
            for index, outcome in stack.enter_context(closing(finishing)):
                record = record_of(labels[number := missing[index]], outcome)
                if isinstance(outcome, Reply):
                    weights.check_answer(record, lambda: _model_info(client, watch))
                elif outcome.reason == "MODEL_NOT_FOUND":
                    weights.check_missing(getattr(work[index], "model", ""))
                if openai_format.is_batch_line(line := lines[number]):
                    record |= openai_format.outcome_fields(line, options, outcome, record)
                with tqdm.external_write_mode():
                    sink.add(record | {"root": weights.root} if answers else record)
                    if answers:
                        _report_error(record)
                num_left -= 1
                num_failed += isinstance(outcome, Error)
        except (KeyboardInterrupt, Outage):
            print(_how_to_go_on(num_left, len(lines), output), file=sys.stderr)
            raise
        if answers:
            answers.rewrite()
    if num_failed:
        raise FatalError(f"{num_failed} of {len(lines)} lines failed")


def _connect(target: TargetConfig, stack: ExitStack) -> tuple[Client, Watch]:
    """A client that retries without a limit once it has reached the server, and its watch."""
    if server := stack.enter_context(own_server(target)):
        target = replace(target, address=server.address, model=None)
    try:
        client = stack.enter_context(connect(target, retry_for=math.inf))
    except Error as error:
        if error.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
            raise Outage(str(error)) from None
        raise
    return client, stack.enter_context(closing(Watch(client.address, target, server)))


def _model_info(client: Client, watch: Watch) -> ModelInfo:
    pool = ThreadPoolExecutor(1)
    call = pool.submit(client.model_info)
    pool.shutdown(wait=False)
    return watch.wait(call.result)


def _report_error(record: Record) -> None:
    if record.get("error"):
        print(f"line {record['line']}: {record['error']['message']}", file=sys.stderr)


def _how_to_go_on(num_left: int, num_lines: int, output: Path | None) -> str:
    advice = "Run it again to do them." if output else "With --output, a rerun would do only those."
    return f"Stopped with {num_left} of {num_lines} lines to go. {advice}"
