"""Real `octavo` processes on loopback, and a client for them."""

import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import grpc
import psutil
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status
from prometheus_client.parser import text_string_to_metric_families

from octavo.connection import bearer, open_channel
from octavo_common import user_secret
from octavo_common.protos import admin_pb2, admin_pb2_grpc, generation_pb2_grpc
from octavo_common.protos import generation_pb2 as pb
from tests.support import warm_starts

# Below the system's ephemeral range, and apart for each of pytest-xdist's processes.
_FIRST_PORT = 20_000 + 100 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 100))


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.01)
    return result


def free_port():
    """A port that stays free: no other test is given it, and nor is a socket that binds port 0."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return str(port)
    pytest.fail("this process has used all its ports")


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed; .ci/run installs it")


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def random_prompt(length, seed=0, vocab_size=300):
    rng = random.Random(seed)
    return [rng.randrange(3, vocab_size) for _ in range(length)]


def request(prompt, **settings):
    """Flat settings, each put in its place. Greedy and deaf to EOS, unless told otherwise."""
    settings = {"temperature": 0, "max_tokens": 8, "ignore_eos": True} | settings
    parts = {
        name: {f.name: settings.pop(f.name) for f in kind.DESCRIPTOR.fields if f.name in settings}
        for name, kind in (("sampling", pb.Sampling), ("stopping", pb.Stopping))
    }
    if isinstance(prompt, str):
        settings["prompt"] = prompt
    elif prompt is not None:
        settings["token_ids"] = {"ids": prompt}
    return pb.GenerateRequest(**parts, **settings)


def beam_request(prompt, width, rules=None, **settings):
    defaults = {"temperature": None, "ignore_eos": False, "max_tokens": 16, "n": width}
    return request(prompt, beam={"width": width, **(rules or {})}, **defaults | settings)


def chat(content, **template_kwargs):
    return {"messages": [{"role": "user", "content": content}], "template_kwargs": template_kwargs}


def joined(messages, index=0):
    """One choice of a stream, as a unary call would give it."""
    parts = [c for message in messages for c in message.choices if c.index == index]
    whole, calls = pb.Choice(), {}
    for part in parts:
        whole.MergeFrom(part)
        for new in part.tool_calls:
            call = calls.setdefault(new.index, pb.ToolCall(index=new.index))
            for name in ("id", "name", "arguments"):
                setattr(call, name, getattr(call, name) + getattr(new, name))
    whole.text = "".join(part.text for part in parts)
    whole.reasoning = "".join(part.reasoning for part in parts)
    del whole.tool_calls[:]
    whole.tool_calls.extend(calls.values())
    return whole


@contextmanager
def fails(code, reason, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value
    info = error_details_pb2.ErrorInfo()
    rpc_status.from_call(caught.value).details[0].Unpack(info)
    assert info.reason == reason
    for word in words:
        assert word in caught.value.details()


def octavo(*arguments, stdin=b"", **environment):
    """Runs a command to its end."""
    command = [sys.executable, "-m", "octavo", *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, env=os.environ | environment, capture_output=True, timeout=120
    )


class Process:
    def __init__(self, arguments, options, log_file, env, popen, prefix):
        command = [*prefix, sys.executable, "-m", "octavo", *map(str, arguments)]
        for name, value in options.items():
            if value is None:
                continue
            flag = name.replace("_", "-")
            switches = {True: f"--{flag}", False: f"--no-{flag}"}
            command.append(switches[value] if isinstance(value, bool) else f"--{flag}={value}")
        any_port = {"OCTAVO_GRPC_PORT": "0", "OCTAVO_HTTP_PORT": "0"}
        self._log = Path(log_file.name)
        self.popen = psutil.Popen(
            command, stderr=log_file, env=any_port | (env or dict(os.environ)), **popen
        )

    def descendants(self):
        """Its living descendants, parents first, without the templates of warm starts."""
        found = []
        for process in self.popen.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if not (has_exited(process) or warm_starts.is_template(process)):
                    found.append(process)
        return found

    def output(self):
        return self._log.read_text()

    def events(self, name):
        lines = [line for line in self.output().split("\n")[:-1] if line.startswith("{")]
        return [event for event in map(json.loads, lines) if event["event"].startswith(name)]

    def await_event(self, name):
        wait_until(lambda: self.events(name) or self.popen.poll() is not None, timeout=240)
        assert self.events(name), self.output()
        return self.events(name)[0]

    def failure(self):
        """Waits for it to fail, and gives what it said."""
        assert self.popen.wait(120) != 0
        assert "Traceback" not in self.output()
        return self.output()


@contextmanager
def run(*arguments, env=None, popen=None, prefix=(), **options):
    if arguments[:1] == ("scheduler",):  # any connection may have been given the default port
        options = {"worker_bind": "tcp://127.0.0.1:*"} | options
    with tempfile.NamedTemporaryFile("a") as log_file:
        process = Process(arguments, options, log_file, env, popen or {}, prefix)
        try:
            yield process
        except BaseException:
            print(process.output()[-3000:])
            raise
        finally:
            with suppress(psutil.NoSuchProcess):
                process.popen.resume()
                process.popen.terminate()
            process.popen.wait(60)


class OwnersAdmin:
    """The admin service, whose calls carry the user's own secret unless they are given a key."""

    def __init__(self, channel):
        self._stub = admin_pb2_grpc.AdminServiceStub(channel)

    def __getattr__(self, method):
        return partial(getattr(self._stub, method), metadata=bearer(user_secret.get()))


class Server:
    def __init__(self, process, security=None, listening=None):
        listening = listening or process.await_event("listening")
        self.process, self.address = process, listening["grpc"]
        self.worker_address, self.http_address = listening["workers"], listening["http"]
        self.key = user_secret.get()
        self.use_channel(open_channel(self.address, security))

    def own_connection(self):
        """A channel that shares no connection, so that it may reach another front end."""
        options = {"grpc.use_local_subchannel_pool": 1, "grpc.initial_reconnect_backoff_ms": 100}
        return grpc.insecure_channel(self.address, list(options.items()))

    def use_channel(self, channel):
        self.channel = channel
        self.api = generation_pb2_grpc.GenerationServiceStub(self.channel)
        self.admin = OwnersAdmin(self.channel)

    def generate(self, prompt, **settings):
        return self.api.Generate(request(prompt, **settings), timeout=240)

    def choice(self, prompt, **settings):
        return self.generate(prompt, **settings).choices[0]

    def stream(self, prompt, timeout=240, **settings):
        return self.api.StreamGenerate(request(prompt, **settings), timeout=timeout)

    def start(self, prompt, timeout=240, **settings):
        return self.api.Generate.future(request(prompt, **settings), timeout=timeout)

    def together(self, requests):
        calls = [self.api.Generate.future(each, timeout=240) for each in requests]
        return [call.result() for call in calls]

    def stats(self):
        return self.admin.GetStats(admin_pb2.GetStatsRequest(), timeout=30)

    def num_requests(self):
        """The scheduler's own count. A call's reply can lag many steps behind it."""
        stats = self.stats()
        return stats.num_running + stats.num_waiting

    def metrics(self):
        families = text_string_to_metric_families(self.http("/metrics", self.key)[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for sample in self.metrics()
            if sample.name == f"octavo:{name}" and labels.items() <= sample.labels.items()
        )

    def frontends(self, count=1):
        """The processes of the last `count` to have started."""
        wait_until(lambda: len(self.process.events("front end started")) >= count)
        return [psutil.Process(e["pid"]) for e in self.process.events("front end started")[-count:]]

    def children(self, module):
        """The living processes that run that module of the scheduler's, parents first."""
        found = []
        for process in self.process.descendants():
            with suppress(psutil.NoSuchProcess):
                if f"octavo_scheduler.{module}" in process.cmdline():
                    found.append(process)
        return found

    def kill_frontend(self, frontend):
        """Returns once another has taken its place."""
        started = len(self.process.events("front end started"))
        frontend.kill()
        wait_until(lambda: len(self.process.events("front end started")) > started)

    def http(self, path, key=None, tls=None, body=None):
        """The status and the body."""
        url = f"{'https' if tls else 'http'}://{self.http_address}{path}"
        call = urllib.request.Request(
            url, body, headers={"Authorization": f"Bearer {key}"} if key else {}
        )
        try:
            with urllib.request.urlopen(call, timeout=30, context=tls) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def post(self, path, body):
        """The status, the headers and the text. `body` is JSON, or bytes."""
        with closing(self.begin_post(path, body)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read().decode()

    def begin_post(self, path, body, key=None):
        connection = http.client.HTTPConnection(self.http_address, timeout=120)
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", path, data, dict(bearer(key)))
        return connection

    def ready_workers(self):
        return [w for w in self.stats().workers if w.state == admin_pb2.WORKER_STATE_READY]

    def is_idle(self):
        stats = self.stats()
        used = sum(w.num_used_blocks + w.num_used_swap_blocks for w in stats.workers)
        return not (stats.num_waiting or stats.num_running or used)

    def is_healthy(self):
        reply = health_pb2_grpc.HealthStub(self.channel).Check(health_pb2.HealthCheckRequest())
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    @contextmanager
    def worker(self, **options):
        with run("worker", **{"scheduler": self.worker_address, "threads": 1} | options) as process:
            process.await_event("model loaded")
            # A GPU worker compiles its kernels meanwhile.
            wait_until(lambda: process.popen.pid in [w.pid for w in self.ready_workers()], 240)
            yield process


@contextmanager
def serve(model, security=None, threads=1, **options):
    """With one thread by default, since a second would mostly spin on another test's core."""
    with run("serve", model, threads=threads, **options) as process:
        process.await_event("ready")
        server = Server(process, security)
        with server.channel:
            yield server


@contextmanager
def scheduler(model, *flags, **options):
    """A scheduler with no workers yet."""
    with run("scheduler", model, *flags, **options) as process:
        server = Server(process)
        with server.channel:
            yield server
