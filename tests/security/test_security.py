import asyncio
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
import trustme
import zmq
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from octavo import AsyncClient, Client, Error
from octavo.connection import TlsConfig, bearer
from octavo_common import sockets, user_secret, wire
from octavo_common.errors import FatalError
from octavo_common.protos import admin_pb2, generation_pb2, worker_pb2
from octavo_scheduler.access.keys import Keys, Scope
from octavo_scheduler.errors import RequestError
from tests.support.servers import fails, octavo, request, run, serve, wait_until

SECRET = "a-secret-of-some-length"


@pytest.fixture(scope="module")
def locked(tiny_llama, tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    with serve(
        tiny_llama,
        security=TlsConfig(ca_file=folder / "ca.pem"),
        api_key="old-key,new-key",
        admin_key="admin-key",
        ssl_certfile=folder / "cert.pem",
        ssl_keyfile=folder / "key.pem",
        link_secret=SECRET,
        worker_bind="tcp://127.0.0.1:*",
        log_level="debug",
    ) as server:
        server.ca_file = folder / "ca.pem"
        yield server


def test_each_call_needs_its_own_kind_of_key_but_health_needs_none(locked):
    reflect = reflection_pb2_grpc.ServerReflectionStub(locked.channel).ServerReflectionInfo
    listing = reflection_pb2.ServerReflectionRequest(list_services="")
    api, admin = ["old-key", "new-key"], ["admin-key"]
    calls = [
        (lambda **k: locked.api.Generate(request("two green"), **k), api),
        (lambda **k: list(locked.api.StreamGenerate(request([5]), **k)), api),
        (lambda **k: locked.api.Tokenize(generation_pb2.TokenizeRequest(prompt="x"), **k), api),
        (lambda **k: locked.api.GetModel(generation_pb2.GetModelRequest(), **k), api),
        (lambda **k: locked.admin.GetStats(admin_pb2.GetStatsRequest(), **k), admin),
        (lambda **k: list(reflect(iter([listing]), **k)), api + admin),
    ]
    for call, accepted in calls:
        for key in (None, "old-ke", *api, *admin):
            if key in accepted:
                assert call(metadata=bearer(key))
            else:
                with fails("UNAUTHENTICATED", "BAD_KEY"):
                    call(metadata=bearer(key))
    assert locked.is_healthy()
    for private in (*api, *admin, SECRET, "two green"):
        assert private not in locked.process.output().replace("--admin-key", "")


def test_http_has_tls_and_only_its_probes_are_open(locked):
    tls = ssl.create_default_context(cafile=locked.ca_file)
    assert [locked.http(path, tls=tls)[0] for path in ("/health", "/ready")] == [200, 200]
    statuses = [locked.http("/metrics", key, tls)[0] for key in (None, "new-key", "admin-key")]
    assert statuses == [401, 401, 200]


def test_both_python_clients_and_openais_routes_use_keys_and_tls(locked):
    async def ask(key):
        async with AsyncClient(locked.address, api_key=key, ca_file=locked.ca_file) as client:
            return await client.generate("one", max_tokens=2, ignore_eos=True)

    assert asyncio.run(ask("new-key")).usage.completion_tokens == 2
    with Client(locked.address, ca_file=locked.ca_file) as client, pytest.raises(Error) as caught:
        client.generate("one")
    assert caught.value.reason == "BAD_KEY"
    tls = ssl.create_default_context(cafile=locked.ca_file)
    for key, statuses in {None: [401, 401], "admin-key": [401, 401], "old-key": [200, 400]}.items():
        got = locked.http("/v1/models", key, tls), locked.http("/v1/completions", key, tls, b"{}")
        assert [status for status, _ in got] == statuses


def test_commands_use_keys_and_tls_and_plain_text_gets_nowhere(locked):
    target = ["--address", locked.address, "--ca-file", locked.ca_file]
    assert b"ready" in octavo("status", *target, OCTAVO_ADMIN_KEY="admin-key").stdout
    assert octavo("generate", "one", "--max-tokens=2", "--api-key=old-key", *target).returncode == 0
    with grpc.insecure_channel(locked.address) as channel, pytest.raises(grpc.RpcError):
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=10)


def test_a_caller_is_told_that_plain_text_met_tls_and_grpc_logs_no_raw_line(locked, tiny):
    for _ in range(2):
        assert b"if the server has TLS" in octavo("status", "--address", locked.address).stderr
        status, body = locked.http("/health")
        assert status == 400 and "use https://" in body
    refusals = partial(locked.process.events, "call refused")
    wait_until(lambda: any("https://" in each.get("cause", "") for each in refusals()))
    assert all(line.startswith("{") for line in locked.process.output().splitlines())
    assert b"seems to have no TLS" in octavo("status", "--tls", "--address", tiny.address).stderr
    assert b"HTTP port" in octavo("status", "--address", tiny.http_address).stderr


def test_both_ends_name_a_wrong_admin_key(locked):
    target = ["--address", locked.address, "--ca-file", locked.ca_file]
    cause = "the key is not one of the server's --admin-key"
    assert cause in octavo("status", *target, "--admin-key=new-key").stderr.decode()
    wait_until(lambda: cause in [e.get("cause") for e in locked.process.events("call refused")])


def test_both_ends_say_once_that_their_link_secrets_differ(locked):
    with run("worker", scheduler=locked.worker_address) as stranger:
        assert "link secret" in stranger.await_event("lost the scheduler")["reason"]
        (line,) = wait_until(lambda: locked.process.events("a worker's handshake"))
    assert "is not the scheduler's" in line["reason"]
    assert len(locked.process.events("worker joined")) == 1


def test_knowing_the_schedulers_public_key_is_not_enough(locked):
    keys = sockets.keys_for(locked.worker_address, sockets.LinkConfig(SECRET))
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.linger, socket.curve_serverkey = 0, keys.scheduler.public
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            socket.connect(locked.worker_address)
            hello = worker_pb2.Hello(protocol_version=wire.PROTOCOL_VERSION)
            socket.send(worker_pb2.ToScheduler(hello=hello).SerializeToString())
            assert refusals.poll(30_000)
            socket.disable_monitor()


@pytest.mark.parametrize(
    "address",
    ["tcp://127.0.0.1:1", "tcp://localhost:1", "tcp://*:1", "tcp://[::]:1", "ipc://@name"],
)
def test_only_a_sockets_file_goes_without_a_secret(address):
    """This check opens no socket."""
    own = sockets.keys_for("ipc://link", sockets.LinkConfig(user_secret.get()))
    assert sockets.keys_for(address, sockets.LinkConfig()) == own
    assert sockets.keys_for("ipc://link", sockets.LinkConfig()) is None


def test_the_users_secret_is_made_once_by_whoever_comes_first(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "new"))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: user_secret.get(), range(8)))) == 1
    (file,) = (tmp_path / "new/octavo").iterdir()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    file.chmod(0o644)
    with pytest.raises(FatalError, match="open to other users"):
        sockets.keys_for("tcp://127.0.0.1:1", sockets.LinkConfig())
    monkeypatch.setenv("XDG_STATE_HOME", str(file))
    with pytest.raises(FatalError, match=r"cannot keep a secret.*--link-secret"):
        sockets.keys_for("tcp://127.0.0.1:1", sockets.LinkConfig())


def test_a_proof_of_the_secret_serves_one_method_for_a_minute():
    keys, now = Keys(own_secret=SECRET), int(time.time())
    keys.check(Scope.CHANGE, "/load", f"Bearer {user_secret.proof(SECRET, '/load')}")
    others = [(SECRET, "/stats"), (SECRET, "/load", now - 90), (SECRET + "x", "/load")]
    for key in [*(user_secret.proof(*each) for each in others), "", "²." + "0" * 64, "9" * 5000]:
        with pytest.raises(RequestError, match="only its own user"):
            keys.check(Scope.CHANGE, "/load", f"Bearer {key}")
    with pytest.raises(RequestError):
        Keys().check(Scope.CHANGE, "/load", f"Bearer {user_secret.proof('', '/load')}")


def test_a_secret_file_is_private_kept_and_read_as_people_save_it(tmp_path):
    config = sockets.LinkConfig(link_secret_file=tmp_path / "secret")
    sockets.create_secret_file(config)
    assert config.link_secret_file.stat().st_mode & 0o777 == 0o600
    config.link_secret_file.write_bytes(f"\ufeff{SECRET}\r\n".encode())
    sockets.create_secret_file(config)
    assert sockets.keys_for("ipc://x", config) == sockets.keys_for(
        "ipc://x", sockets.LinkConfig(SECRET)
    )
    with pytest.raises(FatalError, match="at least 16"):
        sockets.keys_for("ipc://x", sockets.LinkConfig("short"))


def test_a_worker_waits_for_the_secret_file_of_a_scheduler_that_starts_with_it(tmp_path):
    config = sockets.LinkConfig(link_secret_file=tmp_path / "secret")
    threading.Timer(0.2, sockets.create_secret_file, [config]).start()
    sockets.await_secret_file(config)
    assert sockets.keys_for("ipc://x", config)
