"""How `octavo status` shows a server: as tables for a person, or as JSON for a program."""

import json
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from octavo_common.protos import admin_pb2 as pb
from octavo_scheduler.teams import DEFAULT_TEAM

_MAX_TEAMS = 20


def as_json(stats: pb.GetStatsResponse) -> str:
    """Keeps 64-bit integers as numbers. Protobuf's own JSON would write them as strings."""
    return json.dumps(_fields(stats))


def as_tables(stats: pb.GetStatsResponse) -> Group:
    quantised = f"quantised as {stats.quantization}" if stats.quantization else "not quantised"
    lines = [
        f"{stats.model}, {quantised}, on Octavo {stats.version}",
        f"{stats.num_running} running, {stats.num_waiting} waiting; {stats.num_preemptions} "
        f"preemptions, {stats.num_swaps} swaps, {stats.num_migrations} migrations",
        f"Each second: {stats.generation_tokens_per_second:,.0f} tokens generated, "
        f"{stats.prompt_tokens_per_second:,.0f} prompt tokens, "
        f"{stats.requests_per_second:,.1f} requests",
        f"State: {stats.state_dir or 'not kept'}",
    ]
    if stats.keys_file_error:
        lines.append(
            f"The keys file is refused, and an older one is in force: {stats.keys_file_error}"
        )
    parts = [_workers(stats) if stats.workers else Text("No workers."), *_teams(stats)]
    return Group(Text("\n".join(lines)), Text(), *parts)


def _fields(message: Message) -> dict[str, Any]:
    def plain(field: Any, value: Any) -> Any:
        if field.enum_type:
            known = field.enum_type.values_by_number.get(value)
            return known.name if known else value
        return _fields(value) if field.message_type else value

    found = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        is_list = field.is_repeated
        found[field.name] = [plain(field, v) for v in value] if is_list else plain(field, value)
    return found


def _workers(stats: pb.GetStatsResponse) -> Table:
    titles = ["ID", "HOST", "PID", "BACK END", "DRAFTS", "STATE", "RUNNING", "BLOCKS", "STEPS"]
    rows = [
        (
            *(worker.id, worker.host, worker.pid, worker.backend, worker.speculation),
            pb.WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower(),
            worker.num_running,
            f"{worker.num_used_blocks}/{worker.num_blocks}",
            worker.num_steps,
            ", ".join(worker.adapters),
        )
        for worker in stats.workers
    ]
    return _table(titles + ["ADAPTERS"] * any(each.adapters for each in stats.workers), rows)


def _teams(stats: pb.GetStatsResponse) -> list[Table | Text]:
    """The busiest teams. A server without keys has only one team, which is not shown."""
    if [team.name for team in stats.teams] in ([], [DEFAULT_TEAM]):
        return []
    teams = sorted(stats.teams, key=lambda t: (-t.num_running - t.num_waiting, -t.prompt_tokens))
    rows = [
        (t.name, t.num_running, t.num_waiting, f"{t.prompt_tokens:,}", f"{t.completion_tokens:,}")
        for t in teams[:_MAX_TEAMS]
    ]
    table = _table(["TEAM", "RUNNING", "WAITING", "PROMPT TOKENS", "GENERATED"], rows)
    more = [Text(f"{len(teams) - _MAX_TEAMS} more teams are in --json.")]
    return [Text(), table, *more[: len(teams) > _MAX_TEAMS]]


def _table(titles: list[str], rows: Iterable[tuple[object, ...]]) -> Table:
    """Long cells wrap, except in the first column, whose values are arguments for commands."""
    columns = (Column(title, overflow="fold") for title in titles)
    table = Table(*columns, box=None, pad_edge=False, collapse_padding=True)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row[: len(titles)]))
    return table
