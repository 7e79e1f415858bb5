"""Prometheus metrics, under vLLM's names. One registry serves all the front ends."""

import time

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from octavo_common import logs
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.engine.collectors import BUCKET_SECONDS, CoreCollector, TokenCollector
from octavo_scheduler.engine.team_usage import TeamUsage
from octavo_scheduler.errors import Reason
from octavo_scheduler.messages import Closed
from octavo_scheduler.outputs import FinishReason
from octavo_scheduler.request import Request

_BUCKET_TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
_FAILED_OUTCOMES = [
    "cancelled",
    "deadline_exceeded",
    "frontend_exited",
    "context_length_exceeded",
    "invalid_field",
    "queue_full",
    "no_workers",
    "shutting_down",
    "crashes_workers",
    "non_finite_logits",
    "slow_reader",
    "rate_limited",
    "cannot_resume",
]


class RequestProgress:
    """What the metrics remember of one request while it runs."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.is_in_first_wait = False  # it has been queued, and has not yet run
        self.started = 0.0  # when it first ran
        self.first_token_time = 0.0
        self.cached_tokens = 0


class Metrics:
    """Counts what the scheduler does, and what its front ends report."""

    def __init__(self, config: SchedulerConfig, core: Scheduler) -> None:
        model = self._model = config.served_names[0]
        prefix = config.metrics_prefix
        self._registry = registry = CollectorRegistry()
        registry.register(CoreCollector(config, core))
        self.tokens = TokenCollector(prefix, model)
        registry.register(self.tokens)
        self.teams = TeamUsage(config, core)
        registry.register(self.teams)
        self._num_prompt_tokens = self._num_ended = 0
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str) -> Counter:
            family = Counter(f"{prefix}:{name}", meaning, ["model_name"], registry=registry)
            return family.labels(model)

        def counters(name: str, meaning: str, label: str, values: list[str]) -> Counter:
            family = Counter(f"{prefix}:{name}", meaning, ["model_name", label], registry=registry)
            for value in values:  # Prometheus misses the first increase of a new series
                family.labels(model, value.lower())
            return family

        def histogram(name: str, meaning: str) -> Histogram:
            buckets = BUCKET_SECONDS if name.endswith("_seconds") else _BUCKET_TOKENS
            return Histogram(
                f"{prefix}:{name}", meaning, ["model_name"], registry=registry, buckets=buckets
            ).labels(model)

        self.keys_file_refused = Gauge(
            f"{prefix}:keys_file_refused", "1 while it is bad.", ["model_name"], registry=registry
        ).labels(model)
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens taken in.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found.")
        self._exits = counter("num_frontend_exits", "Front ends that exited.")
        self._dropped = counter("log_lines_dropped", "Log lines not written.")
        self._successes = counters(
            "request_success", "Choices finished.", "finished_reason", [*FinishReason.__members__]
        )
        self._failures = counters(
            "request_failure", "Requests failed or cancelled.", "reason", _FAILED_OUTCOMES
        )
        self._error_replies = counters(
            "error_replies", "Calls refused or failed.", "reason", [*Reason.__members__]
        )
        self._queue = histogram("request_queue_time_seconds", "Until running, or giving up.")
        self._first_token = histogram("time_to_first_token_seconds", "Until the first token.")
        self._end_to_end = histogram("e2e_request_latency_seconds", "Until the last token.")
        self._prefill = histogram("request_prefill_time_seconds", "From running to a first token.")
        self._decode = histogram("request_decode_time_seconds", "From first token to last.")
        self._inference = histogram("request_inference_time_seconds", "From running to the end.")
        self._per_token = histogram("request_time_per_output_token_seconds", "A request's mean.")
        self._prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.")
        self._answer_length = histogram("request_generation_tokens", "Tokens in all choices.")
        self._longest = histogram("request_max_num_generation_tokens", "In the longest choice.")

    @property
    def totals(self) -> tuple[int, int, int]:
        """The prompt tokens, the generated tokens and the ended requests so far."""
        return self._num_prompt_tokens, self.tokens.count, self._num_ended

    def begin(self, request: Request) -> RequestProgress:
        self.teams.add(request.params.team, request.adapter_name)
        return RequestProgress(request)

    def render(self) -> bytes:
        self.count_dropped_log_lines(logs.take_dropped_count())
        return generate_latest(self._registry)

    def count_admission(self, progress: RequestProgress, cached_tokens: int) -> None:
        if progress.is_in_first_wait:  # a later admission would hit the request's own blocks
            self.end_first_wait(progress)
            progress.started = time.monotonic()
            progress.cached_tokens = min(cached_tokens, len(progress.request.prompt))

    def end_first_wait(self, progress: RequestProgress) -> None:
        """Also counts a request that never runs, since those have the longest waits."""
        if progress.is_in_first_wait:
            progress.is_in_first_wait = False
            self._queue.observe(time.monotonic() - progress.request.arrival)

    def count_first_token(self, progress: RequestProgress, now: float) -> None:
        """Hears of a choice's first token. Only the first of a request's choices counts."""
        if progress.first_token_time:
            return
        request = progress.request
        progress.first_token_time = now
        self._first_token.observe(now - request.arrival)
        self._prompt_tokens.inc(len(request.prompt))
        self._num_prompt_tokens += len(request.prompt)
        self._queries.inc(len(request.prompt))
        self._hits.inc(progress.cached_tokens)

    def count_outcome(
        self, progress: RequestProgress, report: Closed, num_tokens: int, last_token_time: float
    ) -> None:
        # The caller did not get the tokens past a stop string, or the one after a scored prompt.
        self.tokens.count -= num_tokens - sum(report.choice_lengths)
        self._count_usage(progress, report)
        if report.total_seconds is None:
            self._failures.labels(self._model, report.outcome).inc()
            return
        self._end_to_end.observe(report.total_seconds)
        for finish in report.finish_reasons:
            self._successes.labels(self._model, finish.name.lower()).inc()
        longest = max(report.choice_lengths)
        self._prompt_length.observe(len(progress.request.prompt))
        self._answer_length.observe(sum(report.choice_lengths))
        self._longest.observe(longest)
        prefill = progress.first_token_time - progress.started
        decode = last_token_time - progress.first_token_time
        self._prefill.observe(prefill)
        self._decode.observe(decode)
        self._inference.observe(prefill + decode)
        if longest > 1 and not progress.request.params.beam:  # a beam's tokens all come at its end
            self._per_token.observe(decode / (longest - 1))

    def count_error_reply(self, reason: Reason) -> None:
        self._error_replies.labels(self._model, reason.name.lower()).inc()

    def count_frontend_exit(self) -> None:
        self._exits.inc()

    def count_dropped_log_lines(self, count: int) -> None:
        self._dropped.inc(count)

    def _count_usage(self, progress: RequestProgress, report: Closed) -> None:
        request = progress.request
        team = request.params.team, request.adapter_name
        if progress.started:
            self._num_ended += 1
            self.teams.add(
                *team,
                requests=1,
                prompt_tokens=request.num_input_tokens,
                cached_tokens=progress.cached_tokens,
                generation_tokens=sum(report.choice_lengths),
            )
        elif report.outcome in ("rate_limited", "queue_full"):
            self.teams.add(*team, refusals=1)
