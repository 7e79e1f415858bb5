"""Counts and routes the tokens of all open choices at once, as arrays."""

from array import array
from collections.abc import Callable, Sequence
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
        ("has_gaps", np.bool_),  # a beam has none, since its tokens all come at its end
        ("num_tokens", np.int64),
        ("last_time", np.float64),  # of its last token; 0 before the first
    ],
    align=True,
)


class Arrivals(NamedTuple):
    """How some tokens were spaced, for the metrics."""

    num_tokens: int
    first_times: list[tuple[float, str]]  # each stream's first token: its time, and the request
    gaps: NDArray[np.float64]  # for each later token, the seconds since its stream's previous token


class Streams:
    """A table with a row for each choice of each open request. The core reports tokens by row."""

    def __init__(self, report: Callable[[Arrivals], None]) -> None:
        self._report = report
        self._uncounted = array("i")  # each token's row
        self._deliveries: list[tuple[float, int]] = []  # each one's time and number of tokens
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
            self._table[row] = place, number, team, not request.params.beam, 0, 0
            self._request_ids[row] = request.id
        return rows

    def close(self, rows: list[int]) -> None:
        self.count()
        for row in rows:
            del self._request_ids[row]
        self._free_rows += rows

    def num_tokens(self, rows: list[int]) -> list[int]:
        self.count()
        return [self._num_tokens.item(row) for row in rows]

    def last_token_time(self, rows: list[int]) -> float:
        self.count()
        return max([float(self._last_time.item(row)) for row in rows])

    def take_team_tokens(self, team: str) -> int:
        """The tokens that the team has been given since the last call."""
        self.count()
        index = self._team_index(team)
        count, self._team_tokens[index] = int(self._team_tokens[index]), 0
        return count

    def deliver(self, outputs: CoreOutputs, now: float) -> None:
        """Puts each token into its front end's outbox, and keeps it for `count`."""
        self._route(np.frombuffer(outputs.streams, np.int32), outputs)
        self._uncounted += outputs.streams
        self._deliveries.append((now, len(outputs.streams)))

    def count(self) -> None:
        """Counts the tokens that were delivered since the last call, and reports their spacing.

        Counting many ticks' tokens together costs little more than counting one tick's.
        """
        if not self._uncounted:
            return
        rows = np.array(self._uncounted, np.intp)
        order = rows.argsort(kind="stable")
        delivery_times, sizes = zip(*self._deliveries, strict=True)
        rows, times = rows[order], np.repeat(delivery_times, sizes)[order]
        del self._uncounted[:], self._deliveries[:]
        np.add.at(self._num_tokens, rows, 1)
        np.add.at(self._team_tokens, self._team[rows], 1)
        before = self._last_time[rows]  # the time of each token's predecessor
        np.copyto(before[1:], times[:-1], where=rows[1:] == rows[:-1])
        np.maximum.at(self._last_time, rows, times)
        is_first = before == 0
        ids = map(self._request_ids.__getitem__, rows[is_first].tolist())
        first_times = sorted(zip(times[is_first].tolist(), ids, strict=True))
        gaps = (times - before)[self._has_gaps[rows] & ~is_first]
        self._report(Arrivals(len(rows), first_times, gaps))

    def _route(self, rows: NDArray[np.int32], outputs: CoreOutputs) -> None:
        numbers = self._number[rows]
        if len(self._frontends) == 1:
            tokens = messages.Tokens(
                numbers.tobytes(), outputs.token_ids.tobytes(), outputs.details
            )
            self._frontends[0].outbox.add_tokens(tokens)
            return
        places, ids = self._frontend[rows], np.frombuffer(outputs.token_ids, np.int32)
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
        self._frontend, self._number = table["frontend"], table["number"]
        self._team, self._has_gaps = table["team"], table["has_gaps"]
        self._num_tokens, self._last_time = table["num_tokens"], table["last_time"]
