"""Keeps requests within what the present workers can hold."""

from collections.abc import Collection

import structlog

from octavo_scheduler.core.limits import Limits
from octavo_scheduler.request import Request

log = structlog.get_logger()


class ContextLength:
    def __init__(self, model_max_len: int) -> None:
        self._model_max_len = self.max_model_len = model_max_len
        self._limits: Collection[Limits] = ()

    @property
    def has_workers(self) -> bool:
        return bool(self._limits)

    def update(self, limits: Collection[Limits]) -> None:
        self._limits = limits
        # The smallest pool sets the context, so that any worker can take over any single sequence.
        smallest = min((each.max_len() for each in limits), default=self.max_model_len)
        if (fitted := min(self._model_max_len, smallest)) != self.max_model_len:
            log.info("context length fitted to the KV cache", max_model_len=fitted)
            self.max_model_len = fitted

    def fit(self, request: Request) -> Request:
        width = request.params.width
        longest = max(each.max_len(width, len(request.prompt)) for each in self._limits)
        holder = f"for each of {width} sequences the largest KV cache holds"
        return request.fitted_to(self.max_model_len).fitted_to(longest, holder)
