"""The logprobs of tokens that a request names, however unlikely they are."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo_common import wire
from octavo_kernels.interface import Backend
from octavo_worker.execution.staging import Arrays, Tensors


class RequestedLogprobs:
    """One step's requests. Like prompt logprobs, they run the head on their rows with no graph."""

    def __init__(self, packed: bytes, rows_at_a_time: int) -> None:
        rows, tokens = wire.ints(packed).reshape(-1, 2).T
        distinct, firsts, owners = np.unique(rows, return_index=True, return_inverse=True)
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
        """Returns outputs for `values`.

        A logprob is the logit's gap to the row's best, plus the best's logprob. That takes one pass
        over a row for any number of tokens, and rounds just as the kernels do.
        """
        outputs = {}
        for name, (rows, requests) in self._batches.items():
            logits = logits_of(staged["requested_rows"][rows])
            best_logits, best = logits[:, :vocab_size].max(dim=1)
            _, best_logprobs = backend.logprobs(logits, vocab_size, best.int(), 0)
            owners = staged["requested_owners"][requests]
            gaps = logits[owners, staged["requested_tokens"][requests]] - best_logits[owners]
            outputs[name] = gaps + best_logprobs[owners, 0]
        return outputs

    def values(self, outputs: Mapping[str, NDArray[np.int32]]) -> NDArray[np.float32]:
        return np.concatenate([outputs[name] for name in self._batches]).view(np.float32)
