"""A restart of the engine, as at a reboot. The test starts its own, and leaves the host's alone."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.containers import Stack, output, succeeds
from tests.support.servers import wait_until


@contextmanager
def private_engine(folder, stack):
    """Its own network namespace keeps it from the host's bridges and firewall rules."""
    settings = {
        "data-root": f"{folder}/data",
        "exec-root": f"{folder}/run",
        "pidfile": f"{folder}/pid",
        "hosts": [stack.env["DOCKER_HOST"]],
        "storage-driver": output("docker", "info", "--format={{.Driver}}").strip(),
        "containerd-namespace": stack.name,
    }
    (folder / "daemon.json").write_text(json.dumps(settings))
    script = 'ip link set lo up && exec dockerd --log-level=error --config-file "$0"'
    command = ["unshare", "--net", "sh", "-c", script, folder / "daemon.json"]
    log = folder / "engine.log"
    with log.open("a") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as engine:
        try:
            wait_until(lambda: engine.poll() or succeeds("docker", "info", env=stack.env))
            assert engine.poll() is None, log.read_text()[-3000:]
            yield
        finally:
            engine.terminate()


def test_the_stack_comes_back_after_a_restart_of_the_engine(images, tiny_llama):
    if os.geteuid() or not all(map(shutil.which, ["dockerd", "unshare", "ip"])):
        pytest.skip("starting a second engine needs root, dockerd, unshare and ip")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = shutil.copytree(tiny_llama, folder / "model")
        output("chmod", "-R", "a+rX", model)
        stack = Stack(DOCKER_HOST=f"unix://{folder}/docker.sock", OCTAVO_MODEL="/model")
        mounted = {"volumes": [f"{model}:/model:ro"]}
        stack.override(folder / "model.json", scheduler=mounted, worker=mounted)

        def answer():
            (scheduler,), workers = stack.containers("scheduler"), stack.containers("worker")
            wait_until(
                lambda: [stack.health(c) for c in (scheduler, *workers)] == ["healthy"] * 3, 180
            )
            options = ["--address=127.0.0.1:50051", "--seed=1", "--max-tokens=20"]
            return stack.docker("exec", scheduler, "octavo", "generate", "one", *options)

        with private_engine(folder, stack):
            saving = ["docker", "save", *images.values()]
            with subprocess.Popen(saving, stdout=subprocess.PIPE) as saved:
                output("docker", "load", stdin=saved.stdout, env=stack.env)
            stack.compose("up", "--detach", "--no-build", "--scale=worker=2")
            before = answer()
        with private_engine(folder, stack):
            assert answer() == before != "\n"
            assert len(stack.events("scheduler", "shutting down")) == 1
            stack.compose("down", "--volumes", "--timeout=1")
