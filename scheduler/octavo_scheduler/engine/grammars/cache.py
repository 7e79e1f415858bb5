"""Finds or starts the process for each request's grammar."""

from octavo_scheduler.engine.grammars.fork_server import ForkServer
from octavo_scheduler.engine.grammars.process import GrammarProcess, Listener
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.grammar.messages import Run, TokenizerSpec
from octavo_scheduler.shares import Shares

MAX_IN_USE = 512
MAX_IDLE = 32
_MAX_IDLE_LENGTH = 1 << 20  # of their texts together; a long one can hold 70 MB


class GrammarCache:
    """The compiled grammars, by their text. The most recently used idle ones are kept."""

    def __init__(self, tokenizer: TokenizerSpec, listener: Listener) -> None:
        self._fork_server = ForkServer(tokenizer)
        self._listener = listener
        self._in_use: dict[str, GrammarProcess] = {}
        self._shares = Shares(MAX_IN_USE)
        self._owners: dict[str, str] = {}  # the team that each grammar in use counts against
        self._idle: dict[str, GrammarProcess] = {}  # least recently used first
        self._texts: dict[str, str] = {}  # by request id
        self._to_flush: set[GrammarProcess] = set()

    def compile(self, text: str, request_ids: list[str], team: str) -> None:
        """Calls the listener's `compiled` once the grammar is ready, which may be at once."""
        if text not in self._in_use:
            if not self._shares.try_take(team):
                raise RequestError(Reason.QUEUE_FULL, f"{MAX_IN_USE} other constraints are in use")
            self._owners[text] = team
        process = self._in_use.get(text) or self._idle.pop(text, None)
        if not process or (process.has_failed and not process.tokens):
            process = GrammarProcess(text, self._fork_server, self._listener)
        self._in_use[text] = process
        self._texts |= dict.fromkeys(request_ids, process.text)
        process.add_call(request_ids)

    def advance(self, request_id: str, choice: int, run: Run) -> None:
        process = self._in_use[self._texts[request_id]]
        process.advance((request_id, choice), run)
        self._to_flush.add(process)

    def release(self, request_id: str) -> None:
        """Forgets a request, which need not have a grammar."""
        if (text := self._texts.pop(request_id, None)) is None:
            return
        process = self._in_use[text]
        process.release(request_id)
        self._to_flush.add(process)
        if not process.tokens:
            self._shares.give_back(self._owners.pop(text))
            self._idle[text] = self._in_use.pop(text)
            while len(self._idle) > MAX_IDLE or sum(map(len, self._idle)) > _MAX_IDLE_LENGTH:
                self._idle.pop(next(iter(self._idle))).close()

    def flush(self) -> None:
        """Sends each process the tokens and releases that are queued for it."""
        while self._to_flush:
            self._to_flush.pop().flush()

    def close(self) -> None:
        for process in (*self._in_use.values(), *self._idle.values()):
            process.close()
        self._fork_server.close()
