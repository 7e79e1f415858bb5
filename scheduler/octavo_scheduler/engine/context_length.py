"""Keeps requests within what the present workers can hold."""

from collections.abc import Iterable

import structlog

from octavo_scheduler.core.limits import Limits
from octavo_scheduler.request import Request

log = structlog.get_logger()


class ContextLength:
    """The longest sequence that is served: the model's limit, cut to the smallest KV cache.

    The smallest cache sets the limit, so that any worker can take over any single sequence.
    """

    def __init__(self, model_max_len: int) -> None:
        self._model_max_len = model_max_len
        self.max_model_len = model_max_len
        self._largest: Limits | None = None

    @property
    def has_workers(self) -> bool:
        return self._largest is not None

    def update(self, workers: Iterable[Limits]) -> None:
        """Takes the limits of the workers that accept new requests."""
        by_size = sorted(workers, key=lambda each: (each.max_len(), each.num_blocks))
        self._largest = by_size[-1] if by_size else None
        if by_size:
            fitted = min(self._model_max_len, by_size[0].max_len())
            if fitted != self.max_model_len:
                log.info("context length fitted to the KV cache", max_model_len=fitted)
                self.max_model_len = fitted

    def fit(self, request: Request) -> Request:
        """Cuts an unset `max_tokens`, or raises if the request cannot fit."""
        if not self._largest:
            return request.fitted_to(self._model_max_len)
        width = request.params.width
        longest = self._largest.max_len(width, len(request.prompt)) if width > 1 else None
        return request.fitted_to(self.max_model_len, longest)
