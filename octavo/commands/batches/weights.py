"""Keeps a batch to one model's weights, in a run and from run to run. Numerics may change."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from octavo.commands.batches.records import Record
from octavo.replies import ModelInfo
from octavo_common.errors import FatalError

_DIGITS = 8  # of an adapter's digest, in a reply


class WeightsChanged(FatalError):
    """The server's answers would not be those of the batch's model."""

    def __init__(self, change: str) -> None:
        super().__init__(f"{change}: serve the batch's weights again, or give another --output")


class BatchWeights:
    """The weights that a batch's answers come from.

    Older servers and older files have no id for the weights. The root, the Hub's revision and
    the adapters' digests are then all that can be compared.
    """

    def __init__(self, server: ModelInfo, adapter: str | None, kept: Iterable[Record]) -> None:
        """`adapter` is the one that --model names, if any. Raises if `kept` has other weights."""
        self._server = server
        self.root = _root_of(server)
        if adapter:
            self.root += f" with the adapter {server.adapters[adapter][:_DIGITS]}"
        self._fingerprints: set[tuple[str, str]] = set()  # of this run, with the models' names
        self._ids: set[str] = set()
        self._digests: dict[str, set[str]] = defaultdict(set)  # by name; "" for the model itself
        for record in kept:
            if record.get("root") != self.root:
                raise WeightsChanged(
                    f"the batch has answers of {record.get('root')}, and the server has {self.root}"
                )
            weights_id, digest = _identity_of(record)
            self._ids.update(filter(None, [weights_id]))
            self._digests[str(record.get("model"))].add(digest)
        self._check_id(server.weights)
        for name, digest in server.adapters.items():
            self._check_adapter(name, digest[:_DIGITS])

    def check_answer(self, record: Record, describe_server: Callable[[], ModelInfo]) -> None:
        """Checks an answer. A new fingerprint may mean a restart, so it rechecks the server too."""
        if (source := (record["model"], record["fingerprint"])) not in self._fingerprints:
            self._fingerprints.add(source)
            self._check_server(describe_server())
        weights_id, digest = _identity_of(record)
        self._check_id(weights_id)
        self._check_adapter(record["model"], digest)

    def check_missing(self, name: str) -> None:
        """Call this when the server does not know `name`. Raises if the server used to know it."""
        if name in (*self._server.served_names, *self._server.adapters):
            raise WeightsChanged(f"the server no longer has {name}")

    def _check_server(self, server: ModelInfo) -> None:
        before, now = _root_of(self._server), _root_of(server)
        if before != now:
            raise WeightsChanged(f"the server had {before}, and now has {now}")
        if self._server.revision != server.revision:
            revisions = f"{self._server.revision[:12]}, and is now {server.revision[:12]}"
            raise WeightsChanged(f"the revision of {now} was {revisions}")

    def _check_id(self, weights_id: str) -> None:
        if not weights_id:
            return
        if others := self._ids - {weights_id}:
            raise WeightsChanged(
                f"the weights of {_root_of(self._server)} or their quantisation have changed, "
                f"from {min(others)} to {weights_id}"
            )
        self._ids.add(weights_id)

    def _check_adapter(self, name: str, digest: str) -> None:
        if others := self._digests[name] - {digest}:
            raise WeightsChanged(
                f"the batch has other weights than the adapter {name} has now "
                f"({min(others) or 'no adapter'}, and now {digest or 'no adapter'})"
            )
        self._digests[name].add(digest)


def _root_of(server: ModelInfo) -> str:
    return server.root or server.model  # an older server does not say


def _identity_of(record: Record) -> tuple[str, str]:
    """The id of an answer's weights, and its adapter's digest. Either may be empty."""
    weights_id, _, digest = str(record.get("weights") or "").partition("-")
    _, has_adapter, in_fingerprint = str(record.get("fingerprint")).rpartition("-")
    return weights_id, digest or (in_fingerprint if has_adapter else "")
