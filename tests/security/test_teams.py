"""Teams on a real scheduler. tests/core/test_teams.py has the turns in detail."""

import json
import time
from array import array
from contextlib import closing, contextmanager
from dataclasses import replace

import grpc
import pytest
import yaml

from octavo import Client, Error
from octavo.connection import bearer
from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.engine.team_limits import Allowance
from octavo_scheduler.errors import RequestError
from octavo_scheduler.params import Params
from octavo_scheduler.request import History, Request, Resumption
from octavo_scheduler.teams import Team
from tests.support import adapters, puppet
from tests.support.servers import (
    fails,
    octavo,
    random_prompt,
    request,
    scheduler,
    wait_until,
)

TEAMS = {
    "a": {"keys": ["hunter-a", "hunter-a2"]},
    "b": {"keys": ["hunter-b"]},
    "c": {"keys": ["hunter-c"], "prefix-cache": "a"},
    "d": {"keys": ["hunter-d"], "prefix-cache": "a"},
    "few": {"keys": ["hunter-few"], "max-concurrent-requests": 2},
    "slow": {"keys": ["hunter-slow"], "tokens-per-minute": 600},
    "legal": {"keys": ["hunter-legal"], "models": ["contracts"]},
    "plain": {"keys": ["hunter-plain"], "models": ["alias"]},
}


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    (file := folder / "teams.yaml").write_text(yaml.dump({"teams": TEAMS}))
    options = {"keys_file": file, "api_key": "hunter-flag", "max_num_seqs": 1, "max_queue": 24}
    options["lora_modules"] = f"contracts={adapters.write(folder / 'lora', tiny_llama)}"
    names = ["--served-model-name=tiny", "--served-model-name=alias"]
    with scheduler(tiny_llama, *names, api_server_count=2, log_level="debug", **options) as started:
        started.file = file
        yield started
        assert "hunter" not in started.process.output() + started.http("/metrics", started.key)[1]


@pytest.fixture
def worker(server):
    with puppet.join(server) as joined:
        yield joined


def start(server, team, prompt=(5,), **settings):
    message = request(list(prompt), **{"max_tokens": 1} | settings)
    return server.api.Generate.future(message, timeout=60, metadata=bearer(f"hunter-{team}"))


def generate(server, worker, team, prompt=(5,), **settings):
    call = start(server, team, prompt, **settings)
    worker.answer_until(call.done, 7)
    return call.result()


def post(server, team, body):
    with closing(server.begin_post("/v1/completions", body, f"hunter-{team}")) as connection:
        reply = connection.getresponse()
        return reply.status, reply.headers, json.loads(reply.read())


@contextmanager
def waiting(server, team, count, **settings):
    before = server.num_requests()
    calls = [start(server, team, **settings) for _ in range(count)]
    wait_until(lambda: server.num_requests() == before + count)
    yield calls
    for call in calls:
        call.cancel()
    wait_until(lambda: server.num_requests() <= before)


def test_teams_share_no_prefix_unless_the_file_says_so(server, worker):
    prompt = random_prompt(40)
    teams = ["a", "a2", "b", "flag", "c", "d"]
    hits = [generate(server, worker, team, prompt).usage.cached_tokens for team in teams]
    assert hits == [0, 32, 0, 0, 0, 32]
    for salt in ("'team a' ", "team a", "' ' team a"):
        assert not generate(server, worker, "b", prompt, cache_salt=salt).usage.cached_tokens


def test_a_flood_with_the_best_priority_neither_delays_nor_sheds_another_team(server, worker):
    with waiting(server, "a", 25, priority=-1000) as flood:
        held = worker.receive().step
        late = start(server, "b", priority=1000)
        (shed,) = wait_until(lambda: [call for call in flood if call.done()])
        with fails("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
            shed.result()
        status = octavo("status", "--json", "--address", server.address)
        counts = {
            t["name"]: (t["num_running"], t["num_waiting"])
            for t in json.loads(status.stdout)["teams"]
        }
        assert (counts["a"], counts["b"]) == ((1, 23), (0, 1))
        assert server.metric("team_requests_waiting", team="a") == 23
        worker.reply(held, 7)
        worker.answer(8)
        assert late.result().choices[0].token_ids == [8]


def test_a_team_at_its_limit_of_requests_is_told_to_wait_and_no_other_is(server):
    with waiting(server, "few", 2):
        for _ in range(4):  # on either front end
            status, headers, body = post(server, "few", {"prompt": "one"})
            assert (status, headers["Retry-After"], body["error"]["code"]) == (
                429,
                "1",
                "RATE_LIMITED",
            )
        with waiting(server, "b", 3):
            pass
    status, _, body = post(server, "few", {"prompt": ["one"] * 3})
    assert status == 400 and "few may have 2 open" in body["error"]["message"]
    with waiting(server, "few", 2):
        assert server.metric("team_refusals_total", team="few") == 4


def test_a_team_over_its_tokens_waits_for_as_long_as_it_is_told(server, worker):
    with waiting(server, "b", 1), waiting(server, "slow", 1, prompt=random_prompt(200)):
        pass  # it never ran, and so costs nothing
    began = time.monotonic()
    for seed, length in enumerate([200, 200, 185]):
        generate(
            server, worker, "slow", random_prompt(length, seed), max_tokens=15 * bool(seed) + 1
        )
    with Client(server.address, api_key="hunter-slow", retry_for=0) as client:
        try:
            wait = client.generate([5], max_tokens=1, timeout=0.2)
        except Error as error:
            wait = error
    owed = (585 + 33 + 1 - 600) / 10
    if time.monotonic() - began < owed:  # which only a stalled machine misses
        assert (wait.reason, wait.code) == ("RATE_LIMITED", "RESOURCE_EXHAUSTED")
        assert owed - (time.monotonic() - began) <= wait.retry_after <= owed + 0.001
        time.sleep(wait.retry_after)
    assert generate(server, worker, "slow").choices


def test_streams_that_come_back_after_a_start_are_charged_and_not_refused():
    allowance, fresh = Allowance(), Request("r", 0, array("i", [5] * 400), [], Params(9), "", True)
    allowance.follow(Team(tokens_per_minute=600))
    resumed = replace(fresh, resumption=Resumption("", 0, [History(0, [5] * 200)]))
    for _ in range(3):
        allowance.check([resumed])
        allowance.take(resumed)
    with pytest.raises(RequestError, match=r"try again in 1[12]\d s"):
        allowance.check([fresh])
    allowance._end_of_grace = 0
    with pytest.raises(RequestError, match="600 tokens a minute"):
        allowance.check([resumed])


def test_a_team_sees_and_uses_only_its_models(server, worker):
    def listed(team):
        return [m["id"] for m in json.loads(server.http("/v1/models", f"hunter-{team}")[1])["data"]]

    assert [listed(team) for team in ("a", "legal", "plain")] == [
        ["tiny", "alias", "contracts"],
        ["contracts"],
        ["tiny", "alias"],
    ]
    plain = bearer("hunter-plain")
    assert not server.api.GetModel(pb.GetModelRequest(), metadata=plain).adapters
    assert server.http("/v1/models/contracts", "hunter-plain")[0] == 404
    for team, model in [("legal", ""), ("legal", "tiny"), ("plain", "contracts")]:
        with fails("NOT_FOUND", "MODEL_NOT_FOUND"):
            start(server, team, model=model).result()
        with fails("NOT_FOUND", "MODEL_NOT_FOUND"):
            message = pb.TokenizeRequest(model=model, prompt="one")
            server.api.Tokenize(message, metadata=bearer(f"hunter-{team}"))
    assert generate(server, worker, "plain").model == "tiny"

    reply = generate(server, worker, "legal", random_prompt(9), model="contracts", max_tokens=3)
    (line,) = wait_until(
        lambda: [e for e in server.process.events("request ended") if e["id"] == reply.id]
    )
    assert (line["team"], line["adapter"]) == ("legal", "contracts")
    labels = {"team": "legal", "adapter": "contracts"}
    names = ("requests", "prompt_tokens", "generation_tokens")
    wait_until(lambda: [server.metric(f"team_{n}_total", **labels) for n in names] == [1, 9, 3])


def test_a_changed_file_is_read_again_and_a_bad_one_leaves_the_last_in_force(server, worker):
    def change(text, event):
        count = len(server.process.events(event))
        server.file.write_text(text)
        wait_until(lambda: len(server.process.events(event)) > count)

    def works(team):
        with server.own_connection() as channel:
            call = channel.unary_unary("/octavo.v1.GenerationService/GetModel").future
            return call(b"", metadata=bearer(f"hunter-{team}")).code() is grpc.StatusCode.OK

    with waiting(server, "a", 1) as (begun,):
        rotated = TEAMS | {"a": {"keys": ["hunter-a2", "hunter-a3"], "max-concurrent-requests": 1}}
        change(yaml.dump({"teams": rotated}), "keys file read again")
        wait_until(lambda: not any(works("a") for _ in range(6)))
        with fails("RESOURCE_EXHAUSTED", "RATE_LIMITED"):
            start(server, "a3").result()
        worker.answer(7)
        assert begun.result().choices
    for bad in ("", "teams:\n  a: {keys: [hunter-a"):
        change(bad, "keys file refused")
        assert [works(team) for team in ("a", "a3", "flag")] == [False, True, True]
    assert "not valid YAML" in server.stats().keys_file_error and server.metric("keys_file_refused")
    change(yaml.dump({"teams": TEAMS}), "keys file read again")
    assert not (server.stats().keys_file_error or server.metric("keys_file_refused"))
