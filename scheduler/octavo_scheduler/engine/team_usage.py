"""What each team has used, and with which adapter, for bills and for `octavo status`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from octavo_common.protos.admin_pb2 import TeamStats
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.request.state import Status
from octavo_scheduler.core.scheduler import Scheduler

_COUNTERS = {
    "requests": "Requests that have ended, after they began to run.",
    "refusals": "Requests refused at the team's limit, or shed from the queue.",
    "prompt_tokens": "Prompt tokens, and resumed ones, of the requests that ran.",
    "cached_tokens": "Those of them that came from the prefix cache.",
    "generation_tokens": "Tokens generated.",
}


class TeamUsage(Collector):
    """Counts a request when it ends, so tokens past a stop string are not billed."""

    def __init__(self, config: SchedulerConfig, core: Scheduler) -> None:
        self._prefix = f"{config.metrics_prefix}:team_"
        self._model = config.served_names[0]
        self._core = core
        self._counts = defaultdict[tuple[str, str], Counter[str]](Counter)  # by team and adapter

    def add(self, team: str, adapter: str = "", **counts: int) -> None:
        """Without counts, starts the series at 0, since Prometheus misses a first increase."""
        self._counts[team, adapter].update(counts)

    def stats(self) -> list[TeamStats]:
        totals = defaultdict[str, Counter[str]](Counter)
        for (team, _), counts in self._counts.items():
            totals[team].update(counts)
        running, waiting = self._open_requests()
        return [
            TeamStats(
                name=team,
                num_waiting=waiting[team],
                num_running=running[team],
                prompt_tokens=counts["prompt_tokens"],
                completion_tokens=counts["generation_tokens"],
            )
            for team, counts in totals.items()
            if counts.total() or running[team] or waiting[team]
        ]

    def collect(self) -> Iterator[Metric]:
        for name, meaning in _COUNTERS.items():
            labels = ["model_name", "team", "adapter"]
            counter = CounterMetricFamily(self._prefix + name, meaning, labels=labels)
            for key, counts in self._counts.items():
                counter.add_metric([self._model, *key], counts[name])
            yield counter
        teams = dict.fromkeys(team for team, _ in self._counts)
        for state, numbers in zip(("running", "waiting"), self._open_requests(), strict=True):
            name = f"{self._prefix}requests_{state}"
            gauge = GaugeMetricFamily(name, "Requests.", labels=["model_name", "team"])
            for team in teams:
                gauge.add_metric([self._model, team], numbers[team])
            yield gauge

    def _open_requests(self) -> tuple[Counter[str], Counter[str]]:
        """The numbers of running requests and of waiting requests, by team."""
        running, waiting = Counter[str](), Counter[str]()
        for request in self._core.requests.values():
            (running if request.status is Status.RUNNING else waiting)[request.params.team] += 1
        return running, waiting
