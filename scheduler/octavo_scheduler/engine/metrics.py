"""Prometheus metrics, under vLLM's names, and a log line for each request. No text."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

import structlog
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.outputs import Token

log = structlog.get_logger()

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, model: str, core: Scheduler) -> None:
        self._model = model
        self.registry = registry = CollectorRegistry()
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
                buckets=_SECONDS,
            ).labels(model)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens taken in.").labels(model)
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up.").labels(model)
        self._hits = counter("prefix_cache_hits", "Prompt tokens found.").labels(model)
        self._successes = counter("request_success", "Choices finished.", "finished_reason")
        self._failures = counter("request_failure", "Requests failed or cancelled.", "reason")
        self._queue = seconds("request_queue_time", "From arrival to first running.")
        self._first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self._end_to_end = seconds("e2e_request_latency", "From arrival to the last token.")

    def token_made(self, answer: Answer, token: Token, now: float) -> None:
        """Call it before the answer gets the token."""
        choice, params = answer.choices[token.choice], answer.request.params
        if "first_token" not in answer.timings:
            self._queue.observe(answer.timings["queue"])
            self._first_token.observe(now - answer.arrival)
            self._prompt_tokens.inc(len(answer.request.prompt))
            self._queries.inc(len(answer.request.prompt))
            self._hits.inc(answer.cached_tokens)
        if choice.num_tokens and not params.beam:  # a beam's tokens all come at once
            gap = now - choice.last_token_time
            self._tokens.gaps[bisect_left(_SECONDS, gap)] += 1
            self._tokens.gap_seconds += gap
        choice.last_token_time = now
        if params.max_tokens:
            self._tokens.count += 1

    def request_ended(self, answer: Answer) -> None:
        if answer.is_complete:
            outcome = "complete"
            self._end_to_end.observe(answer.timings["total"])
            for finish in (choice.finish for choice in answer.choices if choice.finish):
                self._successes.labels(self._model, finish.name.lower()).inc()
        else:
            outcome = answer.error.reason.name.lower() if answer.error else "cancelled"
            self._failures.labels(self._model, outcome).inc()
        usage = answer.usage
        log.info(
            "request ended",
            id=answer.request.key,
            correlation_id=answer.request.correlation_id,
            outcome=outcome,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            **{f"{name}_seconds": round(seconds, 4) for name, seconds in answer.timings.items()},
        )


class _TokenCollector(Collector):
    """Plain numbers, because the library's own metrics take a lock for each update."""

    def __init__(self, model: str) -> None:
        self._model, self.count = model, 0
        self.gaps, self.gap_seconds = [0] * (len(_SECONDS) + 1), 0.0

    def collect(self) -> Iterator[Metric]:
        labels = ["model_name"]
        count = CounterMetricFamily("octavo:generation_tokens", "Tokens generated.", labels=labels)
        count.add_metric([self._model], self.count)
        gaps = HistogramMetricFamily(
            "octavo:inter_token_latency_seconds", "Between two tokens of a choice.", labels=labels
        )
        bounds = [*map(floatToGoString, _SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self.gaps), strict=True))
        gaps.add_metric([self._model], buckets, self.gap_seconds)
        yield from (count, gaps)


class _CoreCollector(Collector):
    """Reads the core when scraped, so a step pays nothing and a lost worker's labels vanish."""

    def __init__(self, model: str, core: Scheduler) -> None:
        self._model, self._core = model, core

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
            pool, values = planner.block_manager.pool, [self._model, worker]
            running.add_metric(values, len(planner.running))
            usage.add_metric(values, pool.num_used / pool.num_blocks)
            steps.add_metric(values, planner.num_steps)
        yield from (running, usage, steps)
