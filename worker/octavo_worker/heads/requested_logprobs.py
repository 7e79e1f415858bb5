"""The logprobs of tokens that a request names, however unlikely they are."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import logprobs_mode, wire
from octavo_kernels.interface.backend import Backend
from octavo_worker.device.staging import Arrays, Tensors


class RequestedLogprobs:
    """One step's requests. Like prompt logprobs, they run the head on their rows with no graph."""

    def __init__(
        self, packed: bytes, mode: str, sample_rows: NDArray[np.int32], rows_at_a_time: int
    ) -> None:
        self._gives_logits = logprobs_mode.gives_logits(mode)
        self.is_processed = logprobs_mode.is_processed(mode)
        rows, tokens = wire.ints(packed).reshape(-1, 2).T
        distinct, firsts, owners = np.unique(rows, return_index=True, return_inverse=True)
        if self.is_processed:  # use each row's first sample in place of the row
            distinct = (sample_rows == distinct[:, None]).argmax(axis=1).astype(np.int32)
        self.arrays: Arrays = {
            "requested_rows": distinct,
            "requested_owners": owners % rows_at_a_time,  # each token's row within its batch
            "requested_tokens": tokens,
        }
        spans = pairwise([*firsts[::rows_at_a_time], len(tokens)])
        self._batches = {
            f"requested {index}": (
                slice(index * rows_at_a_time, (index + 1) * rows_at_a_time),
                slice(*span),
            )
            for index, span in enumerate(spans)
        }

    def compute(
        self,
        backend: Backend,
        vocab_size: int,
        logits_of: Callable[[Tensor], Tensor],
        staged: Tensors,
    ) -> dict[str, Tensor]:
        """Returns outputs for `values`. If `is_processed`, `logits_of` takes samples, and not rows.

        A logprob is the logit's gap to the row's best, plus the best's logprob. That takes one pass
        over a row for any number of tokens, and rounds just as the kernels do.
        """
        outputs = {}
        for name, (rows, requests) in self._batches.items():
            logits = logits_of(staged["requested_rows"][rows])
            owners = staged["requested_owners"][requests]
            outputs[name] = logits[owners, staged["requested_tokens"][requests]]
            if not self._gives_logits:
                best_logits, best = logits[:, :vocab_size].max(dim=1)
                _, best_logprobs = backend.logprobs(logits, vocab_size, best.int(), 0)
                outputs[name] = outputs[name] - best_logits[owners] + best_logprobs[owners, 0]
        return outputs

    def values(self, outputs: Mapping[str, NDArray[np.int32]]) -> NDArray[np.float32]:
        return np.concatenate([outputs[name] for name in self._batches]).view(np.float32)
