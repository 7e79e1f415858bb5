"""Hosts that are set up in awkward ways: proxies, long paths, memory limits and IPv6."""

import os
import resource
import socket
import sys
from functools import partial

import pytest

from octavo import Client
from scripts.missing_names import missing
from tests.support import warm_starts
from tests.support.checkpoints import SMOLLM
from tests.support.containers import succeeds
from tests.support.servers import free_port, octavo, run, scheduler, serve, wait_until

pytestmark = pytest.mark.slow

GIB = 1 << 30


def test_a_private_server_runs_behind_a_proxy_and_under_a_long_tmpdir(tiny_llama, tmp_path):
    (long := tmp_path / ("x" * 120)).mkdir()
    proxy = f"http://127.0.0.1:{free_port()}"
    proxies = dict.fromkeys(["https_proxy", "http_proxy", "grpc_proxy"], proxy) | {"no_proxy": ""}
    done = octavo(
        "generate", "one", "--max-tokens=4", "--model", tiny_llama, TMPDIR=str(long), **proxies
    )
    assert done.returncode == 0 and done.stdout.strip(), done.stderr
    assert not list(long.glob("octavo-*"))


def test_a_python_built_for_an_old_c_library(tiny_llama, tmp_path):
    """As conda's is."""
    lacking = {"os": ["memfd_create", "O_PATH", "O_TMPFILE"], "mmap": ["MADV_HUGEPAGE"]}
    lines = [f"vars(__import__({m!r})).pop({n!r}, None)" for m in lacking for n in lacking[m]]
    (tmp_path / "sitecustomize.py").write_text("\n".join(lines))
    environment = os.environ | warm_starts.COLD | {"PYTHONPATH": str(tmp_path)}
    with serve(tiny_llama, env=environment) as server:
        assert server.choice([5], constraint={"regex": "12"}, ignore_eos=False).text == "12"


def test_the_scan_for_names_that_a_python_lacks(tmp_path):
    file = tmp_path / "module.py"
    file.write_text("import os\nfrom mmap import mmap, MADV_NONE\nos.O_NONE | os.O_RDONLY")
    assert missing([file]) == [f"{file}:2: mmap.MADV_NONE", f"{file}:3: os.O_NONE"]


def limited(kind, size):
    return {"preexec_fn": partial(resource.setrlimit, kind, (size, size))}


def torch_fits(limit):
    return succeeds(sys.executable, "-c", "import torch", **limit)  # its CUDA build maps 3 GB


@pytest.mark.parametrize(
    "limit",
    [limited(resource.RLIMIT_AS, 4 * GIB), limited(resource.RLIMIT_DATA, 2 * GIB)],
    ids=["-v 4 GiB", "-d 2 GiB"],
)
def test_the_cache_fits_a_ulimit(limit):
    with serve(SMOLLM, threads=None, popen=limit) as server:
        assert "Paris" in server.choice("The capital of France is").text


def test_a_low_ulimit_is_enough_for_torchs_cpu_build_and_is_named_for_its_cuda_build():
    if torch_fits(limit := limited(resource.RLIMIT_AS, 5 * GIB // 2)):
        test_the_cache_fits_a_ulimit(limit)
    else:
        with run("serve", SMOLLM, popen=limit) as launcher:
            assert "raise `ulimit -v` from 2560 MiB" in launcher.failure()


def test_every_ipv6_address_includes_ipv4(tiny_llama):
    with scheduler(tiny_llama, host="::") as server:
        server.process.await_event("there is no --api-key")
        grpc_port, http_port = (a.rpartition(":")[2] for a in (server.address, server.http_address))
        for host in ("127.0.0.1", "[::1]"):
            server.http_address = f"{host}:{http_port}"
            assert server.http("/health")[0] == 200
            with Client(f"{host}:{grpc_port}", timeout=30) as client:
                assert client.model_info().architecture == "llama"


def test_a_host_name_with_only_an_ipv6_address(tiny_llama, tmp_path):
    (hosts := tmp_path / "hosts").write_text(f"127.0.0.1 {socket.gethostname()}\n::1 six\n")
    script = 'mount --bind "$0" /etc/hosts && exec "$@"'
    with_name = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, hosts]
    if not succeeds(*with_name, "true"):
        pytest.skip("this user cannot make a mount namespace, to give a process its own /etc/hosts")
    port, secret = free_port(), {"OCTAVO_LINK_SECRET": "a-secret-of-some-length"}
    options = {"prefix": with_name, "env": os.environ | secret}
    with (
        run("scheduler", tiny_llama, host="six", worker_bind=f"tcp://[::1]:{port}", **options) as s,
        run("worker", scheduler=f"tcp://six:{port}", num_blocks=64, **options),
    ):
        wait_until(lambda: s.events("worker joined"))
        address = s.await_event("listening")["grpc"].replace("six", "[::1]")
        with Client(address, timeout=30) as client:
            assert client.generate("one", max_tokens=1).usage.completion_tokens == 1
