"""Joins the parts of an answer. A batch uses this module too, so no tokenizer is imported."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from octavo_common.protos import generation_pb2 as pb


def joined_fingerprint(fingerprints: Iterable[str]) -> str:
    """Joins distinct fingerprints as "a+b". No single worker can repeat such an answer."""
    return "+".join(dict.fromkeys("+".join(fingerprints).split("+")))


def joined_calls(parts: Iterable[pb.ToolCall]) -> list[pb.ToolCall]:
    """One call for each run of parts that have the same index."""
    runs = (list(run) for _, run in groupby(parts, attrgetter("index")))
    return [
        pb.ToolCall(
            index=run[0].index,
            id=run[0].id,
            name=run[0].name,
            arguments="".join(part.arguments for part in run),
        )
        for run in runs
    ]
