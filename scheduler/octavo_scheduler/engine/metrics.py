"""Prometheus metrics, under vLLM's names. One registry serves all the front ends."""

import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from octavo_common import logs
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.errors import Reason
from octavo_scheduler.messages import Closed
from octavo_scheduler.request import Request

_BUCKET_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]


class RequestProgress:
    """What the metrics remember of one request while it runs."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.queue_seconds: float | None = None
        self.cached_tokens = 0
        self.num_tokens = 0
        self.is_streamed = not request.params.beam  # a beam's tokens all come at its end
        self.last_token_times = [0.0] * request.params.n  # of each choice

    def note_admission(self, cached_tokens: int) -> None:
        if self.queue_seconds is None:  # after a preemption, the hits are on its own blocks
            self.queue_seconds = time.monotonic() - self.request.arrival
            self.cached_tokens = cached_tokens


class Metrics:
    """Counts what the scheduler does, and what its front ends report."""

    def __init__(self, model: str, core: Scheduler) -> None:
        self._model = model
        self._registry = registry = CollectorRegistry()
        registry.register(_CoreCollector(model, core))
        self._tokens = _TokenCollector(model)
        registry.register(self._tokens)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"octavo:{name}", meaning, ["model_name", *labels], registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"octavo:{name}_seconds",
                meaning,
                ["model_name"],
                registry=registry,
                buckets=_BUCKET_SECONDS,
            ).labels(model)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens taken in.").labels(model)
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up.").labels(model)
        self._hits = counter("prefix_cache_hits", "Prompt tokens found.").labels(model)
        self._successes = counter("request_success", "Choices finished.", "finished_reason")
        self._failures = counter("request_failure", "Requests failed or cancelled.", "reason")
        self._error_replies = counter("error_replies", "Calls refused or failed.", "reason")
        self._exits = counter("num_frontend_exits", "Front ends that exited.").labels(model)
        self._dropped = counter("log_lines_dropped", "Log lines not written.").labels(model)
        self._queue = seconds("request_queue_time", "From arrival to first running.")
        self._first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self._end_to_end = seconds("e2e_request_latency", "From arrival to the last token.")

    def render(self) -> bytes:
        self.count_dropped_log_lines(logs.take_dropped_count())
        return generate_latest(self._registry)

    def count_token(self, progress: RequestProgress, choice: int, now: float) -> None:
        tokens = self._tokens
        if not progress.num_tokens:
            self._count_prompt(progress, now)
        elif (last := progress.last_token_times[choice]) and progress.is_streamed:
            tokens.gap_buckets[bisect_left(_BUCKET_SECONDS, now - last)] += 1
            tokens.gap_seconds += now - last
        progress.last_token_times[choice] = now
        progress.num_tokens += 1
        tokens.count += 1

    def count_outcome(self, progress: RequestProgress, report: Closed) -> None:
        # The caller did not get the tokens past a stop string, or the one after a scored prompt.
        self._tokens.count -= progress.num_tokens - report.completion_tokens
        if report.total_seconds is None:
            self._failures.labels(self._model, report.outcome).inc()
            return
        self._end_to_end.observe(report.total_seconds)
        for finish in report.finish_reasons:
            self._successes.labels(self._model, finish.name.lower()).inc()

    def count_error_reply(self, reason: Reason) -> None:
        self._error_replies.labels(self._model, reason.name.lower()).inc()

    def count_frontend_exit(self) -> None:
        self._exits.inc()

    def count_dropped_log_lines(self, count: int) -> None:
        self._dropped.inc(count)

    def _count_prompt(self, progress: RequestProgress, now: float) -> None:
        request = progress.request
        self._queue.observe(progress.queue_seconds or 0)
        self._first_token.observe(now - request.arrival)
        self._prompt_tokens.inc(len(request.prompt))
        self._queries.inc(len(request.prompt))
        self._hits.inc(progress.cached_tokens)


class _TokenCollector(Collector):
    """The metrics that change with each token, as plain numbers: the library's own take a lock."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.count = 0
        self._last_scraped = 0  # `count` may be corrected downwards, and a counter must not fall
        self.gap_buckets = [0] * (len(_BUCKET_SECONDS) + 1)
        self.gap_seconds = 0.0

    def collect(self) -> Iterator[Metric]:
        labels = ["model_name"]
        count = CounterMetricFamily("octavo:generation_tokens", "Tokens generated.", labels=labels)
        self._last_scraped = max(self._last_scraped, self.count)
        count.add_metric([self._model], self._last_scraped)
        gaps = HistogramMetricFamily(
            "octavo:inter_token_latency_seconds", "Between two tokens of a choice.", labels=labels
        )
        bounds = [*map(floatToGoString, _BUCKET_SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self.gap_buckets), strict=True))
        gaps.add_metric([self._model], buckets, self.gap_seconds)
        yield from (count, gaps)


class _CoreCollector(Collector):
    """Reads the core at each scrape, so steps pay nothing and a lost worker's series vanish."""

    def __init__(self, model: str, core: Scheduler) -> None:
        self._model = model
        self._core = core

    def collect(self) -> Iterator[Metric]:
        core = self._core
        for kind, name, meaning, value in (
            (GaugeMetricFamily, "num_requests_waiting", "Requests in the queue.", len(core.queue)),
            (GaugeMetricFamily, "num_workers", "Workers that have loaded.", len(core.planners)),
            *(
                (CounterMetricFamily, f"num_{event}", f"Requests' {event}.", core.counts[event])
                for event in ("preemptions", "swaps", "migrations")
            ),
        ):
            family = kind(f"octavo:{name}", meaning, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family

        labels = ["model_name", "worker"]
        running = GaugeMetricFamily("octavo:num_requests_running", "Requests.", labels=labels)
        usage = GaugeMetricFamily("octavo:kv_cache_usage_perc", "From 0 to 1.", labels=labels)
        steps = CounterMetricFamily("octavo:num_steps", "Steps finished.", labels=labels)
        for worker, planner in core.planners.items():
            pool = planner.block_manager.pool
            values = [self._model, worker]
            running.add_metric(values, len(planner.running))
            usage.add_metric(values, pool.num_used / pool.num_blocks)
            steps.add_metric(values, planner.num_steps)
        yield from (running, usage, steps)
