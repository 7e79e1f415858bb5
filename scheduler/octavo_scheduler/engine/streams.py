"""Counts and routes the tokens of all open choices at once, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo_scheduler import messages
from octavo_scheduler.engine.frontends.process import Frontend
from octavo_scheduler.outputs import CoreOutputs
from octavo_scheduler.request import Request

_STREAM = np.dtype(
    [
        ("frontend", np.int32),  # an index into `Streams._frontends`
        ("number", np.int32),  # the front end's own number for the stream
        ("team", np.int32),
        ("mark", np.int32),  # scratch space, for finding the streams that appear twice
        ("num_tokens", np.int64),
        ("last_time", np.float64),  # of its last token; 0 before the first
    ]
)


class Arrivals(NamedTuple):
    """How some tokens were spaced, for the metrics."""

    started: list[str]  # the request of each stream that got its first token
    gaps: NDArray[np.float64]  # the seconds since the last token, for each other stream
    num_followers: int  # the tokens that came together with an earlier one of their stream


class Streams:
    """A table with a row for each choice of each open request. The core reports tokens by row."""

    def __init__(self) -> None:
        self._use(np.zeros(0, _STREAM))
        self._free_rows: list[int] = []
        self._request_ids: dict[int, str] = {}  # by row
        self._frontends: list[Frontend] = []
        self._teams: dict[str, int] = {}
        self._team_tokens = np.zeros(0, np.int64)  # since each team's last `take_team_tokens`

    def set_frontends(self, frontends: Sequence[Frontend]) -> None:
        """Follows a change of front ends. A front end that has left must have no open stream."""
        new = [frontends.index(each) if each in frontends else -1 for each in self._frontends]
        rows = list(self._request_ids)
        self._frontend[rows] = np.take(np.array(new, np.int32), self._frontend[rows])
        self._frontends = list(frontends)

    def open(self, request: Request, frontend: Frontend) -> list[int]:
        """Returns a row for each of the request's choices."""
        while len(self._free_rows) < len(request.streams):
            size = len(self._table)
            self._use(np.concatenate((self._table, np.zeros(size + 64, _STREAM))))
            self._free_rows += reversed(range(size, len(self._table)))
        rows = [self._free_rows.pop() for _ in request.streams]
        place, team = self._frontends.index(frontend), self._team_index(request.params.team)
        for row, number in zip(rows, request.streams, strict=True):
            self._table[row] = place, number, team, 0, 0, 0
            self._request_ids[row] = request.id
        return rows

    def close(self, rows: list[int]) -> None:
        for row in rows:
            del self._request_ids[row]
        self._free_rows += rows

    def num_tokens(self, rows: list[int]) -> list[int]:
        return [self._num_tokens.item(row) for row in rows]

    def last_token_time(self, rows: list[int]) -> float:
        return max([float(self._last_time.item(row)) for row in rows])

    def take_team_tokens(self, team: str) -> int:
        """The tokens that the team has been given since the last call."""
        index = self._team_index(team)
        count, self._team_tokens[index] = int(self._team_tokens[index]), 0
        return count

    def deliver(self, outputs: CoreOutputs, now: float) -> Arrivals:
        """Counts the tokens, and puts each into its front end's outbox."""
        rows = np.array(outputs.streams, np.intp)
        self._route(rows, outputs)
        np.add.at(self._num_tokens, rows, 1)
        np.add.at(self._team_tokens, self._team[rows], 1)
        self._mark[rows] = order = np.arange(len(rows))
        distinct = rows[self._mark[rows] == order]
        before = self._last_time[distinct]
        self._last_time[distinct] = now
        started = [self._request_ids[row] for row in distinct[before == 0].tolist()]
        gaps = now - (before[before != 0] if started else before)
        return Arrivals(started, gaps, len(rows) - len(distinct))

    def _route(self, rows: NDArray[np.intp], outputs: CoreOutputs) -> None:
        numbers, ids = self._number[rows], np.frombuffer(outputs.token_ids, np.int32)
        if len(self._frontends) == 1:
            tokens = messages.Tokens(numbers.tobytes(), ids.tobytes(), outputs.details)
            self._frontends[0].outbox.add_tokens(tokens)
            return
        places = self._frontend[rows]
        for place, frontend in enumerate(self._frontends):
            if (is_own := places == place).any():
                indexes = is_own.cumsum() - 1
                details = {
                    indexes.item(i): each for i, each in outputs.details.items() if is_own[i]
                }
                tokens = messages.Tokens(numbers[is_own].tobytes(), ids[is_own].tobytes(), details)
                frontend.outbox.add_tokens(tokens)

    def _team_index(self, team: str) -> int:
        if team not in self._teams:
            self._teams[team] = len(self._teams)
            self._team_tokens = np.append(self._team_tokens, 0)
        return self._teams[team]

    def _use(self, table: NDArray[np.void]) -> None:
        self._table = table
        columns = (table[name] for name in _STREAM.names or ())
        self._frontend, self._number, self._team, self._mark, self._num_tokens, self._last_time = (
            columns
        )
