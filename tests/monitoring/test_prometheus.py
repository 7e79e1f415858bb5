"""A real Prometheus scrapes a server under load, and runs the queries that deploy/ ships."""

import json
import math
import re
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml

from tests.support.load import under_load
from tests.support.servers import free_port, need, random_prompt, request, scheduler, wait_until

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
# What the panels of vLLM's example dashboard read.
VLLM_HISTOGRAMS = [
    "e2e_request_latency_seconds",
    "inter_token_latency_seconds",
    "time_to_first_token_seconds",
    "request_time_per_output_token_seconds",
    *(f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode")),
    *(f"request_{kind}_tokens" for kind in ("prompt", "generation", "max_num_generation")),
]
VLLM_SERIES = [
    *(f"{name}_{part}" for name in VLLM_HISTOGRAMS for part in ("bucket", "sum", "count")),
    *("prompt_tokens_total", "generation_tokens_total", "request_success_total"),
    *("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "cache_config_info"),
]


class Prometheus:
    def __init__(self, stack, folder, target):
        """With the shipped files, but quick, and with alerts that fire without their delay."""
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        rules = (DEPLOY / "prometheus/alerts.yml").read_text()
        (folder / "alerts.yml").write_text(re.sub(r"for: \w+", "for: 0m", rules))
        self._address = f"127.0.0.1:{free_port()}"
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command += [f"--web.listen-address={self._address}", "--log.level=warn"]
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder)).kill)
        wait_until(self._has_scraped)

    def get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as reply:
            return json.load(reply)["data"]

    def values(self, query):
        found = [float(each["value"][1]) for each in self.get("query", query=query)["result"]]
        return [value for value in found if math.isfinite(value)]

    def rules(self):
        return {rule["name"]: rule for rule in self.get("rules")["groups"][0]["rules"]}

    def firing(self):
        return {name for name, rule in self.rules().items() if rule["state"] == "firing"}

    def _has_scraped(self):
        with suppress(OSError):
            return self.values("up") == [1]


@pytest.mark.parametrize("prefix", ["octavo", "vllm"])
def test_every_query_has_data_and_alerts_fire(tiny_llama, tmp_path, prefix):
    need("prometheus")
    subprocess.run(
        ["promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml"], check=True
    )
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())

    def filled_in(query):
        query = query.replace("${prefix}", prefix).replace("$__rate_interval", "1m")
        return query.replace("$model_name", "m")

    with ExitStack() as stack:
        options = {"served_model_name": "m", "metrics_prefix": prefix, "max_queue": 8}
        server = stack.enter_context(scheduler(tiny_llama, **options))
        prometheus = Prometheus(stack, tmp_path, server.http_address)
        wait_until(lambda: prometheus.firing() == {"OctavoNoWorkers"})

        def call():
            server.together([request(random_prompt(40, seed), max_tokens=90) for seed in range(4)])

        worker = stack.enter_context(server.worker(num_blocks=24))
        with under_load([call]) as load:
            load.await_calls(3)
            wait_until(lambda: "OctavoPreempting" in prometheus.firing())
        queries = [filled_in(t["expr"]) for panel in dashboard["panels"] for t in panel["targets"]]
        queries += [f'{prefix}:{name}{{model_name="m"}}' for name in VLLM_SERIES]
        queries += [re.sub(r" (>|==) [\d.]+$", "", r["query"]) for r in prometheus.rules().values()]
        assert [query for query in queries if not prometheus.values(query)] == []
        variable = filled_in(dashboard["templating"]["list"][-1]["query"])
        series, label = re.fullmatch(r"label_values\((.*), (.*)\)", variable).groups()
        assert prometheus.get(f"label/{label}/values", **{"match[]": series}) == ["m"]
        assert prometheus.values(f"{prefix}:cache_config_info{{num_gpu_blocks='24'}}") == [1]
        assert {rule["health"] for rule in prometheus.rules().values()} == {"ok"}
        print(f"{len(queries)} queries have data")

        worker.popen.kill()
        wait_until(lambda: not server.ready_workers())
        calls = [server.start([5]) for _ in range(9)]
        wait_until(lambda: any(call.done() for call in calls))
        server.kill_frontend(*server.frontends())
        expected = {"OctavoQueueFull", "OctavoFrontEndExited", "OctavoRequestsFailing"}
        wait_until(lambda: expected <= prometheus.firing())
        server.process.popen.kill()
        wait_until(lambda: "OctavoDown" in prometheus.firing())
