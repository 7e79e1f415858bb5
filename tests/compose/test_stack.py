"""compose.yaml with its default model. The tests share one stack, and run in this order."""

import http.client
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import pytest

from octavo import Client
from tests.chaos.callers import Call, answer_of
from tests.support import access, adapters
from tests.support.chat_models import RECORD, WEATHER
from tests.support.checkpoints import SMOLLM
from tests.support.containers import Stack, output
from tests.support.load import under_load
from tests.support.servers import chat, fails, joined, random_prompt, request, wait_until

REQUESTS = [
    request(
        None,
        chat=chat(f"Tell me of river {i}."),
        temperature=1,
        seed=i,
        max_tokens=60,
        logprobs=True,
    )
    for i in range(9)
]


@pytest.fixture(scope="module")
def stack(images, base_image):
    stack = Stack(BASE_IMAGE=base_image)
    try:
        stack.compose("up", "--detach", "--wait", "--scale=worker=3")
        stack.server = stack.connect()
        stack.expected = [stack.server.api.Generate(each).choices[0] for each in REQUESTS]
        yield stack
    finally:
        stack.compose("down", "--volumes", "--timeout=1")


def await_workers(stack, count):
    server = stack.server
    wait_until(lambda: len(server.ready_workers()) == len(server.stats().workers) == count, 180)


def scale(stack, count):
    stack.compose("up", "--detach", f"--scale=worker={count}")
    await_workers(stack, count)


def check_stream(stack, index):
    messages = stack.server.api.StreamGenerate(REQUESTS[index], timeout=180)
    assert joined(messages) == stack.expected[index]


def test_three_workers_start_on_an_empty_volume(stack):
    await_workers(stack, 3)
    for container in stack.containers("scheduler") + stack.containers("worker"):
        assert (stack.health(container), stack.inspect(container)["RestartCount"]) == ("healthy", 0)
    logs = stack.compose("logs", "--no-log-prefix")
    complaints = [line for line in logs.splitlines() if re.search('"(warning|error)"', line)]
    assert len(complaints) == 1 and "there is no --api-key" in complaints[0], logs
    assert len(stack.events("worker", "model loaded")) == 3


def test_nothing_runs_as_root_or_belongs_to_it(stack):
    for container in stack.containers("scheduler") + stack.containers("worker"):
        _, *rows = stack.docker("top", container, "-o", "uid,pid").splitlines()
        assert {row.split()[0] for row in rows} == {"10001"}
        run = partial(stack.docker, "exec", container)
        assert run("find", "/models", "/run/octavo", "/var/lib/octavo", "!", "-uid", "10001") == ""
        assert run("stat", "--format=%a", "/run/octavo/link-secret") == "600\n"


def test_no_stream_notices_what_happens_to_the_workers(stack):
    server = stack.server

    @contextmanager
    def moving_streams(what):
        """Yields a busy worker's container. Streams must move off it, and all must then finish."""
        before = server.stats().num_migrations
        (busy, *_) = wait_until(lambda: [w for w in server.ready_workers() if w.num_running > 1])
        yield busy.host
        moved = wait_until(lambda: server.stats().num_migrations - before)
        load.await_calls(2)
        print(f"\n{what}: {moved} streams moved", end="")

    scale(stack, 1)
    with under_load([partial(check_stream, stack, i) for i in range(len(REQUESTS))]) as load:
        scale(stack, 3)
        wait_until(lambda: all(worker.num_steps for worker in server.ready_workers()))

        with moving_streams("killed") as victim:
            stack.docker("kill", victim)
        scale(stack, 3)

        with moving_streams("crashed") as victim:  # and so is restarted by the engine
            (pid,) = [worker.pid for worker in server.ready_workers() if worker.host == victim]
            stack.docker("exec", "--detach", victim, "sh", "-c", f"kill -KILL {pid}")
        await_workers(stack, 3)
        assert stack.inspect(victim)["RestartCount"] == 1

        with moving_streams("cut off") as victim:
            stack.docker("network", "disconnect", f"{stack.name}_default", victim)
        wait_until(lambda: stack.health(victim) == "unhealthy")
        stack.docker("network", "connect", f"{stack.name}_default", victim)
        await_workers(stack, 3)

        with moving_streams("paused") as victim:
            stack.docker("pause", victim)
        stack.docker("unpause", victim)
        await_workers(stack, 3)

        with moving_streams("scaled to 1"):
            wait_until(lambda: all(worker.num_running for worker in server.ready_workers()))
            scale(stack, 1)
    print(f"\n{sum(load.counts)} streams, each equal to an undisturbed one", end="")
    assert server.is_idle() and server.metric("request_failure_total") == 0


def test_streams_and_an_adapter_outlast_the_schedulers_container(stack, tmp_path):
    scale(stack, 2)
    loads = len(stack.events("worker", "model loaded"))
    (container,) = stack.containers("scheduler")
    lora = adapters.write(tmp_path / "lora", SMOLLM, std=0.01, target_modules=["q_proj", "v_proj"])
    output("chmod", "-R", "a+rX", lora)
    stack.docker("cp", lora, f"{container}:/tmp/lora")
    stack.docker("exec", container, "octavo", "load-adapter", "legal", "/tmp/lora")
    common = {"model": "legal", "temperature": 1, "max_tokens": 60, "logprobs": True}
    kinds = [{"ignore_eos": True, "n": 2}, {"json_schema": RECORD}, {"regex": "([a-z]{3}; ){30}"}]
    kinds += [{"tools": [WEATHER], "tool_choice": "required"}]
    calls = [
        Call("Weather in Oslo?", common | kind | {"seed": i}) for i, kind in enumerate(kinds * 2)
    ]
    ids_in_streams = []

    def check(call, expected):
        replies = list(call.send(client, stream=True))
        assert answer_of(replies) == expected
        ids_in_streams.append(len({reply.id for reply in replies}))

    with Client(stack.server.address) as client:
        callers = [partial(check, c, answer_of([c.send(client, stream=False)])) for c in calls]
        with under_load(callers) as load:
            for restart in (
                partial(stack.docker, "restart", "--time=0", container),
                # A new container has neither the adapter's files nor anything else of the old one.
                partial(
                    stack.compose, "up", "--detach", "--force-recreate", "--timeout=0", "scheduler"
                ),
            ):
                load.await_calls()
                restart()
                load.await_calls(2)
    num_resumed = sum(count > 1 for count in ids_in_streams)
    assert num_resumed
    print(
        f"\n{sum(load.counts)} streams through two restarts, {num_resumed} of them resumed", end=""
    )
    stack.server = stack.connect()
    await_workers(stack, 2)
    assert len(stack.events("worker", "model loaded")) == loads


def owners_secret(stack):
    (container,) = stack.containers("scheduler")
    return stack.docker("exec", container, "sh", "-c", "cat ~/.local/state/octavo/secret || true")


def test_who_can_reach_what(stack):
    access.check_routes(stack.server, "Compose, no keys", owners_secret(stack))
    (container,) = stack.containers("scheduler")
    published = stack.inspect(container)["NetworkSettings"]["Ports"]
    cells = {port: {each["HostIp"] for each in found or ()} for port, found in published.items()}
    meanings = {"loopback": {"127.0.0.1"}, "its network, with the secret": set()}
    column = access.column("Port", "Compose").items()
    assert cells == {f"{row.split()[-1]}/tcp": meanings[cell] for row, cell in column}
    (worker, _) = stack.containers("worker")
    assert not any(stack.inspect(worker)["NetworkSettings"]["Ports"].values())
    stranger = "OCTAVO_LINK_SECRET_FILE= OCTAVO_READY_FILE= exec timeout 20 octavo worker"
    stack.docker("exec", "--detach", worker, "sh", "-c", stranger)  # with a secret of its own
    wait_until(lambda: stack.events("scheduler", "a worker's handshake failed"))
    assert len(stack.server.stats().workers) == 2


@pytest.mark.parametrize("path", ["/v1/models", "/metrics"])
@pytest.mark.parametrize(("host", "status"), [("a.example", 403), ("scheduler:8000", 200)])
def test_a_page_that_rebinds_its_name_reads_nothing(stack, path, host, status):
    with closing(http.client.HTTPConnection(stack.server.http_address, timeout=30)) as connection:
        connection.request("GET", path, headers={"Host": host})
        assert connection.getresponse().status == status


def test_stopping_the_stack_finishes_its_streams_and_refuses_new_calls_at_once(stack):
    server = stack.server
    long = [request([5, 6], temperature=1, seed=seed, max_tokens=150) for seed in range(9)]
    expected = [reply.choices[0] for reply in server.together(long)]
    with ThreadPoolExecutor(len(long) + 1) as pool:
        streams = [pool.submit(joined, server.api.StreamGenerate(each)) for each in long]
        wait_until(lambda: server.stats().num_running == len(long))
        stops = partial(stack.events, "scheduler", "shutting down")
        earlier, stopping = stops(), pool.submit(stack.compose, "stop")
        wait_until(lambda: stops() != earlier)
        with fails("UNAVAILABLE", "SHUTTING_DOWN"):
            server.generate([5])
        assert not all(stream.done() for stream in streams)
        assert [stream.result() for stream in streams] == expected
        stopping.result()
    for container in stack.containers("scheduler") + stack.containers("worker"):
        assert stack.inspect(container)["State"]["ExitCode"] == 0  # and not the engine's SIGKILL


def test_limits_are_honoured_and_a_proxy_disturbs_no_check(stack, tmp_path):
    proxied = dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:9") | {
        "HF_HUB_OFFLINE": "1"
    }
    stack.env |= {"OCTAVO_THREADS": "", "OCTAVO_KV_CACHE_SIZE": ""}
    limits = {"cpus": 1.5, "mem_limit": "1g", "memswap_limit": "1g"}
    stack.override(tmp_path / "limits.json", scheduler={"environment": proxied}, worker=limits)
    stack.compose("up", "--detach", "--wait", "--scale=worker=1")
    server = stack.server = stack.connect()
    assert "ready" in stack.docker("exec", *stack.containers("scheduler"), "octavo", "status")
    assert stack.events("worker", "back end chosen")[-1]["threads"] == 1
    cache = stack.events("worker", "KV cache made")[-1]
    assert 0 < cache["kv_cache_mib"] < 512
    prompts = [random_prompt(256, seed) for seed in range(cache["num_blocks"] // 16 + 1)]
    server.together([request(prompt, max_tokens=1) for prompt in prompts])  # they fill every block
    worker = stack.inspect(*stack.containers("worker"))
    assert (worker["State"]["OOMKilled"], worker["RestartCount"]) == (False, 0)
    print(f"\nwithin 1 GiB: a KV cache of {cache['kv_cache_mib']} MiB", end="")


def test_who_can_reach_what_with_keys(stack):
    stack.env |= {"OCTAVO_API_KEY": access.TEAM_KEY, "OCTAVO_ADMIN_KEY": access.ADMIN_KEY}
    stack.compose("up", "--detach", "--wait", "scheduler")
    access.check_routes(stack.connect(), "Compose, both", owners_secret(stack))
