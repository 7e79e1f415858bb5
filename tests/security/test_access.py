"""The tables of docs/security.md. tests/compose has compose's columns."""

import http.client
import re
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from octavo_common import sockets, user_secret
from octavo_scheduler.config import SchedulerConfig
from tests.support import access, haproxy, puppet
from tests.support.servers import fails, octavo, scheduler

ROOT = Path(__file__).parents[2]
API, ADMIN = {"api_key": access.TEAM_KEY}, {"admin_key": access.ADMIN_KEY}
ROWS = ["gRPC, 50051", "HTTP, 8000", "Workers, 50052"]


def ports_of(server, process):
    """A column of the first table, as it is found. There must be no further port."""
    found = access.listening(process)
    addresses = server.address, server.http_address, server.worker_address or ""
    cells = [
        found.pop(int(p), "") if (p := a.rpartition(":")[2]).isdigit() else "no port"
        for a in addresses
    ]
    if cells[2] != "no port" and access.needs_the_secret(addresses[2], user_secret.get()):
        cells[2] += ", with the secret"
    assert not found
    return dict(zip(ROWS, cells, strict=True))


@pytest.mark.parametrize(
    ("title", "options", "proxied_title"),
    [
        ("No keys", {}, "HAProxy, no keys"),
        ("API keys", API, None),
        ("An admin key", ADMIN, None),
        ("Both", API | ADMIN, "HAProxy, both"),
    ],
)
def test_every_route_and_method(tiny_llama, title, options, proxied_title):
    addresses = haproxy.free_addresses() if proxied_title else None
    ports = haproxy.ports_of("BLUE", addresses) if addresses else {}
    with scheduler(tiny_llama, **options | ports) as server:
        access.check_routes(server, title, user_secret.get())
        if addresses:
            with puppet.connect(
                server
            ) as worker:  # the proxy serves only a scheduler that is ready
                worker.enrol(server, is_ready=lambda: server.http("/ready")[0] == 200)
                with haproxy.proxy(
                    addresses | {"GREEN_GRPC": server.address, "GREEN_HTTP": server.http_address}
                ) as proxy:
                    access.check_routes(proxy, proxied_title, user_secret.get())
                    if options:  # its status must not be lost for coming before the request's end
                        with fails("UNAUTHENTICATED", "BAD_KEY"):
                            proxy.generate("x" * 1_000_000)
                    assert ports_of(proxy, proxy.process) == access.column("Port", "HAProxy")


def test_the_ports_of_serve_and_of_a_scheduler(tiny, bare):
    assert ports_of(tiny, tiny.process.popen) == access.column("Port", "`octavo serve`")
    assert ports_of(bare, bare.process.popen) == access.column("Port", "`octavo scheduler`")
    defaults = SchedulerConfig()
    assert (defaults.grpc_port, defaults.http_port) == (50051, 8000)
    assert sockets.DEFAULT_WORKER_ADDRESS == "tcp://127.0.0.1:50052"
    binds = re.findall(r'bind "\$\{\w+-(.*)\}"', haproxy.CONFIG.read_text())
    assert binds == ["127.0.0.1:8000", "127.0.0.1:50051"]


def test_the_manifests_need_both_keys_and_let_in_whom_the_table_says():
    manifests = {
        (each["kind"], each["metadata"]["name"]): each["spec"]
        for file in ROOT.glob("deploy/kubernetes/*.yaml")
        for each in yaml.safe_load_all(file.read_text())
    }
    pods = {r: manifests["Deployment", f"octavo-{r}"]["template"] for r in ("scheduler", "worker")}
    for role, pod in pods.items():
        policy = manifests["NetworkPolicy", f"octavo-{role}"]
        assert policy["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
        assert policy["policyTypes"] == ["Ingress"] and ("ingress" in policy) == (role != "worker")
        assert {"secretRef": {"name": "octavo-link"}} in pod["spec"]["containers"][0]["envFrom"]
    labelled = {"namespaceSelector": {"matchLabels": {"octavo-caller": "true"}}}
    workers = {"podSelector": {"matchLabels": pods["worker"]["metadata"]["labels"]}}
    peers = {"its namespace, and labelled ones": [{"podSelector": {}}, labelled]}
    peers["its workers, with the secret"] = [workers]
    rules = manifests["NetworkPolicy", "octavo-scheduler"]["ingress"]
    assert {port["port"]: rule["from"] for rule in rules for port in rule["ports"]} == {
        int(row.split()[-1]): peers[cell]
        for row, cell in access.column("Port", "Kubernetes").items()
    }
    (container,) = pods["scheduler"]["spec"]["containers"]
    for name in ("OCTAVO_API_KEY", "OCTAVO_ADMIN_KEY"):
        required = {"secretKeyRef": {"name": "octavo-keys", "key": name}}
        assert {"name": name, "valueFrom": required} in container["env"]


def test_commands_find_the_users_secret_and_another_users_cannot_change_anything(bare, tmp_path):
    command = ["unload-adapter", "none", "--address", bare.address]
    assert b"there is no adapter none" in octavo(*command).stderr
    assert b"only its own user" in octavo(*command, XDG_STATE_HOME=str(tmp_path)).stderr
    assert octavo("status", *command[2:], XDG_STATE_HOME=str(tmp_path)).returncode == 0
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("method", "path", "host", "has_origin", "status"),
    [
        ("POST", "/tokenize", "a.example", True, 403),
        ("POST", "/tokenize", "A.example.:8000", True, 403),
        ("POST", "/tokenize", "127.0.0.1.a.example", True, 403),
        ("POST", "/tokenize", "intranet", True, 403),
        ("GET", "/v1/models", "a.example:8000", False, 403),
        ("GET", "/metrics", "a.example", False, 403),
        ("POST", "/tokenize", "localhost:8000", True, 200),
        ("POST", "/tokenize", "[::1]:8000", True, 200),
        ("POST", "/tokenize", "a.example", False, 200),  # no browser posts without an Origin
        ("GET", "/ready", "a.example", False, 200),
        ("GET", "/v1/models", "host.docker.internal:8000", False, 200),
        ("GET", "/v1/models", "app.example", False, 200),  # it is in --allowed-origins
    ],
)
def test_a_page_that_rebinds_its_name(agent, method, path, host, has_origin, status):
    headers = {"Host": host} | ({"Origin": f"http://{host}"} if has_origin else {})
    with closing(http.client.HTTPConnection(agent.http_address, timeout=30)) as connection:
        connection.request(method, path, '{"prompt": "one"}' if method == "POST" else None, headers)
        assert connection.getresponse().status == status
