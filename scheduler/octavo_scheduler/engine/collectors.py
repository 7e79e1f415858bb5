"""The metrics that are put together at each scrape, so that a step pays next to nothing."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.scheduler import Scheduler

BUCKET_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]
_SPECULATION = {
    "drafts": "Drafts verified.",
    "draft_tokens": "Tokens in those drafts.",
    "accepted_tokens": "Drafted tokens accepted.",
}


class TokenCollector(Collector):
    """The metrics that change with each token. The library's own would take a lock each time."""

    def __init__(self, prefix: str, model: str) -> None:
        self._prefix = prefix
        self._model = model
        self.count = 0
        self._last_scraped = 0  # `count` may be corrected downwards, and a counter must not fall
        self._bounds = np.array(BUCKET_SECONDS)
        self._gap_buckets = np.zeros(len(BUCKET_SECONDS) + 1, np.int64)
        self._gap_seconds = 0.0

    def add(self, num_tokens: int, gaps: NDArray[np.float64]) -> None:
        self.count += num_tokens
        np.add.at(self._gap_buckets, self._bounds.searchsorted(gaps), 1)
        self._gap_seconds += float(gaps.sum())

    def collect(self) -> Iterator[Metric]:
        labels = ["model_name"]
        count = CounterMetricFamily(
            f"{self._prefix}:generation_tokens", "Tokens generated.", labels=labels
        )
        self._last_scraped = max(self._last_scraped, self.count)
        count.add_metric([self._model], self._last_scraped)
        gaps = HistogramMetricFamily(
            f"{self._prefix}:inter_token_latency_seconds",
            "Between two tokens of a choice.",
            labels=labels,
        )
        bounds = [*map(floatToGoString, BUCKET_SECONDS), "+Inf"]
        buckets = list(zip(bounds, self._gap_buckets.cumsum().tolist(), strict=True))
        gaps.add_metric([self._model], buckets, self._gap_seconds)
        yield from (count, gaps)


class CoreCollector(Collector):
    """Reads the queue and the workers from the core. A lost worker's series thus vanish."""

    def __init__(self, config: SchedulerConfig, core: Scheduler) -> None:
        self._config = config
        self._core = core

    def collect(self) -> Iterator[Metric]:
        core = self._core
        config = self._config
        pools = {worker: each.batch.blocks.pool for worker, each in core.workers.items()}
        num_blocks = sum(pool.num_blocks for pool in pools.values())
        total_usage = sum(pool.num_used for pool in pools.values()) / max(1, num_blocks)
        limits = [each.limits for each in core.workers.values()]
        running = {worker: len(each.running) for worker, each in core.workers.items()}
        usage = {worker: pool.num_used / pool.num_blocks for worker, pool in pools.items()}
        steps = {worker: each.num_steps for worker, each in core.workers.items()}

        yield self._metric("num_requests_waiting", "Requests in the queue.", len(core.queue))
        yield self._metric("num_workers", "Workers that have loaded.", len(core.workers))
        # vLLM's autoscalers read one series of these two from a server.
        is_total = config.metrics_prefix == "vllm"
        yield self._metric(
            "num_requests_running", "Requests.", sum(running.values()) if is_total else running
        )
        yield self._metric(
            "kv_cache_usage_perc", "From 0 to 1.", total_usage if is_total else usage
        )
        yield self._metric("gpu_cache_usage_perc", "Of all workers, from 0 to 1.", total_usage)
        yield self._metric("num_steps_total", "Steps finished.", steps)
        for event in ("preemptions", "swaps", "migrations"):
            yield self._metric(f"num_{event}_total", f"Requests' {event}.", core.counts[event])
        yield self._metric(
            "num_adapter_loads_total", "Adapters sent to a worker.", core.counts["adapter_loads"]
        )
        for name, meaning in _SPECULATION.items():
            yield self._metric(f"spec_decode_num_{name}_total", meaning, core.counts[name])
        yield self._metric(
            "cache_config_info",
            "The KV cache of all workers together.",
            1,
            block_size=str(config.block_size),
            num_gpu_blocks=str(sum(each.in_all_layers(each.num_blocks) for each in limits)),
            enable_prefix_caching=str(config.enable_prefix_caching),
        )

    def _metric(
        self, name: str, meaning: str, value: float | Mapping[str, float], **labels: str
    ) -> Metric:
        """A counter if the name ends in _total, or else a gauge. `value` may be by worker."""
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        name = f"{self._config.metrics_prefix}:{name}"
        family = kind(name, meaning)
        labels["model_name"] = self._config.served_names[0]
        if isinstance(value, Mapping):
            for worker, each in value.items():
                family.add_sample(name, labels | {"worker": worker}, each)
        else:
            family.add_sample(name, labels, value)
        return family
