import json
import socket
import time
from contextlib import closing
from http.client import HTTPConnection
from importlib import metadata

import pytest
from openai import OpenAI

from octavo import Client, Error
from octavo_common.errors import FatalError
from octavo_scheduler.errors import Reason
from octavo_worker.startup import devices
from tests.support import puppet
from tests.support.servers import octavo, random_prompt, request, scheduler, wait_until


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


def test_status_has_the_model_the_rates_and_only_numbers_for_numbers(tiny, tiny_llama):
    tiny.generate(random_prompt(9))
    shown = octavo("status", "--address", tiny.address).stdout.decode()
    assert all(words in shown for words in ("0/2048", "ngram", "not quantised", "Each second"))
    stats = json.loads(octavo("status", "--json", "--address", tiny.address).stdout)
    (worker,) = stats["workers"]
    settled = stats["model"], stats["version"], stats["quantization"], worker["speculation"]
    assert settled == (str(tiny_llama), metadata.version("octavo"), "", "ngram")
    counts = stats["num_migrations"], worker["num_steps"], stats["teams"][0]["prompt_tokens"]
    assert {type(each) for each in counts} == {int}
    tiny.generate(random_prompt(9))
    rates = tiny.stats()
    assert rates.generation_tokens_per_second > 0 < rates.prompt_tokens_per_second


def test_the_log_gives_a_move_the_whole_pause_that_the_caller_saw(bare):
    """Its parts are a last step that never ends, a wait for a worker, and a slow recomputation."""
    stream = bare.stream(random_prompt(9), max_tokens=2)
    with puppet.join(bare) as old:
        old.say_after_prompt([5])
        first, began = next(stream), time.monotonic()
        time.sleep(0.2)
    with puppet.join(bare) as new:
        step = new.receive().step
        time.sleep(0.2)
        least = time.monotonic() - began
        new.reply(step, 5)
        list(stream)
    (line,) = wait_until(
        lambda: [event for event in bare.process.events("request ended") if event["id"] == first.id]
    )
    assert line["moving_seconds"] >= least - 1e-4


def test_replicas_claim_different_gpus(tmp_path):
    assert [devices.claim_gpus(tmp_path, 4, count) for count in (1, 2)] == [[0], [1, 2]]
    with pytest.raises(FatalError, match="needs 2 of 4 GPUs, and 1 are unclaimed"):
        devices.claim_gpus(tmp_path, 4, 2)


def ended(server, correlation_id):
    lines = server.process.events("request ended")
    return [line for line in lines if line["correlation_id"] == correlation_id]


def test_the_log_line_of_a_request_that_was_preempted_and_moved_explains_its_time(bare):
    first = bare.start(random_prompt(1000), n=3, max_tokens=24)
    wait_until(lambda: bare.stats().num_waiting == 1)
    call = bare.start(random_prompt(1000, 1), n=3, max_tokens=24, correlation_id="unlucky")
    wait_until(lambda: bare.stats().num_waiting == 2)
    before = bare.stats().num_preemptions
    with puppet.join(bare, num_blocks=131) as worker:
        worker.answer_until(lambda: bare.num_requests() == 1, 5)
        assert first.result()
        worker.receive()
        wait_until(lambda: bare.stats().num_running)
    with puppet.join(bare) as worker:
        worker.answer_until(call.done, 5)
        last = bare.stats().workers[0].id
    (line,) = wait_until(lambda: ended(bare, "unlucky"))
    assert (line["worker"], line["moves"]) == (last, 1)
    assert line["preemptions"] == bare.stats().num_preemptions - before > 0
    phases = [line[f"{p}_seconds"] for p in ("queue", "prefill", "decode", "preempted", "moving")]
    assert sum(phases) == pytest.approx(line["total_seconds"], abs=0.001)


@pytest.mark.parametrize("outcome", ["cancelled", "deadline_exceeded"])
def test_a_request_that_never_ran_has_its_wait_logged_and_counted(bare, outcome):
    def counts():
        failures = bare.metric("request_failure_total", reason=outcome)
        return failures, bare.metric("request_queue_time_seconds_count")

    failures, waits = counts()
    call = bare.start([5], timeout=60 if outcome == "cancelled" else 1, correlation_id=outcome)
    wait_until(lambda: bare.stats().num_waiting)
    if outcome == "cancelled":
        call.cancel()
    (line,) = wait_until(lambda: ended(bare, outcome))
    assert (line["outcome"], line["worker"]) == (outcome, "")
    assert line["queue_seconds"] == line["total_seconds"] > 0
    assert counts() == (failures + 1, waits + 1)


def test_x_request_id_is_logged_and_echoed_whatever_the_outcome(tiny):
    header = ("x-request-id", "from-grpc")
    _, call = tiny.api.Generate.with_call(request([5]), metadata=[header])
    stream = tiny.api.StreamGenerate(request([5]), metadata=[header])
    refused = tiny.api.Generate.future(request([5], temperature=-1), metadata=[header])
    assert list(stream) and refused.exception()
    assert all(header in each.trailing_metadata() for each in (call, stream, refused))
    with Client(tiny.address) as client:
        client.generate([5], max_tokens=1, metadata={"X-Request-Id": "from-grpc"})
        client.generate([5], max_tokens=1, metadata=[header])
        client.generate([5], max_tokens=1, metadata={"x-request-id": "long" * 100})
        for bad in (header, "ab", 1, [("a", 1)], {1: "a"}, {"a b": "c"}, {"a": "\n"}):
            with pytest.raises(Error) as caught:
                client.generate([5], metadata=bad)
            assert caught.value.field == "metadata"
    wait_until(lambda: len(ended(tiny, "from-grpc")) == 4)

    for path, body, status in [
        ("/v1/completions", {"prompt": "one"}, 200),
        ("/v1/completions", {"prompt": "one", "stream": True}, 200),
        ("/v1/completions", {}, 400),
        ("/nowhere", {}, 404),
    ]:
        with closing(HTTPConnection(tiny.http_address)) as connection:
            connection.request("POST", path, json.dumps(body), {"X-Request-Id": "from-http"})
            reply = connection.getresponse()
            assert (reply.status, reply.headers["x-request-id"]) == (status, "from-http")


def test_probes_answer_head(tiny):
    for path in ("/health", "/ready"):
        with closing(HTTPConnection(tiny.http_address)) as connection:
            connection.request("HEAD", path)
            assert connection.getresponse().status == 200


@pytest.mark.slow
def test_every_refusal_is_counted_from_zero_and_few_are_logged(tiny_llama):
    with scheduler(tiny_llama) as server:
        zeros = {(s.name, s.labels.get("reason")) for s in server.metrics() if s.value == 0}
        assert {("octavo:error_replies_total", r.name.lower()) for r in Reason} <= zeros
        assert ("octavo:request_failure_total", "queue_full") in zeros
        started = time.monotonic()
        server.post("/v1/completions", {"prompt": "one", "A private prompt": 1})
        for _ in range(50):
            server.post("/v1/completions", {"prompt": "private", "temperature": "private"})
            server.http("/nowhere")
            assert server.channel.unary_unary("/no/Such").future(b"").code().name == "UNIMPLEMENTED"
            with socket.create_connection(server.http_address.split(":")) as connection:
                connection.sendall(b"not HTTP\r\n\r\n")
                assert b" 400 " in connection.recv(99)
        counts = {
            "unknown_field": 1,
            "invalid_field": 50,
            "unknown_route": 100,
            "malformed_request": 50,
        }
        assert {r: server.metric("error_replies_total", reason=r) for r in counts} == counts
        lines = server.process.events("call refused")
        assert {line["reason"] for line in lines} == set(counts)
        assert len(lines) <= 1 + 3 * (1 + (time.monotonic() - started) // 10)
        assert (lines[1]["route"], lines[1]["field"]) == ("/v1/completions", "temperature")
        assert "private" not in server.process.output()


@pytest.mark.slow
def test_a_silent_stream_gets_comments_that_clients_ignore(bare, worker):
    client = OpenAI(base_url=f"http://{bare.http_address}/v1", api_key="-", max_retries=0)
    body = {"model": "", "prompt": [5], "max_tokens": 1, "stream": True}
    with closing(bare.begin_post("/v1/completions", body)) as connection:
        stream = client.completions.create(**body)  # it returns once the headers have come
        assert connection.getresponse().readline() == b": keep-alive\n"
    worker.answer_until(bare.is_idle, 5)
    assert [chunk.choices[0].finish_reason for chunk in stream] == ["length"]


@pytest.mark.slow
def test_a_stream_that_waits_long_for_a_worker_still_gets_its_503(tiny_llama):
    with scheduler(tiny_llama, worker_wait=17) as server:
        status, _, text = server.post("/v1/completions", {"prompt": [5], "stream": True})
        assert (status, json.loads(text)["error"]["code"]) == (503, "NO_WORKERS")
