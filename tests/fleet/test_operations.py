import json

import pytest

from octavo_common.errors import FatalError
from octavo_worker.loading import devices
from tests.support.servers import octavo, random_prompt, wait_until


def total(samples, name):
    return sum(sample.value for sample in samples if sample.name == f"octavo:{name}")


def test_metrics_and_the_log_count_a_request(tiny):
    prompt, before = random_prompt(20, "metrics"), tiny.metrics()
    tiny.generate(prompt, max_tokens=5)
    reply = tiny.generate(prompt, max_tokens=5, correlation_id="mine")
    after = tiny.metrics()
    expected = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 16,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
    }
    assert {name: total(after, name) - total(before, name) for name in expected} == expected
    (line,) = wait_until(
        lambda: [event for event in tiny.process.events("request ended") if event["id"] == reply.id]
    )
    assert (line["correlation_id"], line["completion_tokens"]) == ("mine", 5)
    assert 0 < line["first_token_seconds"] <= line["total_seconds"]


def test_gauges_follow_the_queue_and_each_worker(bare, worker):
    calls = [bare.start(random_prompt(32, seed), n=8) for seed in range(3)]
    wait_until(lambda: bare.stats().num_waiting == 2)
    samples = bare.metrics()
    assert [total(samples, f"num_requests_{state}") for state in ("running", "waiting")] == [1, 2]
    (usage,) = [sample for sample in samples if sample.name == "octavo:kv_cache_usage_perc"]
    assert (usage.labels["worker"], usage.value) == (bare.stats().workers[0].id, (2 + 8) / 256)
    assert total(samples, "num_migrations_total") == bare.stats().num_migrations
    for call in calls:
        call.cancel()
    wait_until(bare.is_idle)


def test_status(tiny):
    assert b"0/2048" in octavo("status", "--address", tiny.address).stdout
    stats = json.loads(octavo("status", "--json", "--address", tiny.address).stdout)
    assert (stats["num_waiting"], stats["workers"][0]["num_blocks"]) == (0, 2048)


def test_replicas_claim_different_gpus(tmp_path):
    assert [devices.claim_gpus(tmp_path, 4, count) for count in (1, 2)] == [[0], [1, 2]]
    with pytest.raises(FatalError, match="needs 2 of 4 GPUs, and 1 are unclaimed"):
        devices.claim_gpus(tmp_path, 4, 2)
