"""The deployment files, as far as they can be checked without a container engine."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.support.servers import Server, run, wait_until

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.mark.slow
def test_the_compose_services_run_as_processes(tiny_llama, tmp_path):
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    # What the container's network and volumes would provide, on loopback.
    local = {port: free_port() for port in ("50051", "50052", "8000")}
    local |= {"0.0.0.0": "127.0.0.1", "//scheduler": "//127.0.0.1", "/run/octavo": str(tmp_path)}

    def start(name, replica):
        places = local | {"/tmp": str(tmp_path / replica)}
        (tmp_path / replica).mkdir()

        def adapt(text):
            text = re.sub(r"\$\{\w+:-(.*)\}", r"\1", text)
            return re.sub("|".join(map(re.escape, places)), lambda match: places[match[0]], text)

        service = services[name]
        settings = {key: adapt(value) for key, value in service["environment"].items() if value}
        environment = os.environ | settings | {"OCTAVO_MODEL": str(tiny_llama)}
        process = stack.enter_context(run(*service["command"], env=environment))
        check = [
            {"python": sys.executable}.get(w, adapt(w)) for w in service["healthcheck"]["test"][1:]
        ]
        wait_until(lambda: subprocess.run(check, capture_output=True).returncode == 0)
        return process

    with ExitStack() as stack:
        server = Server(start("scheduler", "scheduler"))
        workers = [start("worker", f"worker{index}") for index in range(2)]
        wait_until(lambda: len(server.ready_workers()) == 2)
        assert server.generate("one").usage.completion_tokens == 8
        assert workers[0].await_event("KV cache made")["kv_cache_mib"] == 1024
        assert (tmp_path / "link-secret").exists()
    assert [process.popen.returncode for process in (server.process, *workers)] == [0, 0, 0]


def compose_command():
    """Version 1 is still common under the same name, and cannot read these files."""
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]):
            done = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if done.returncode == 0 and not done.stdout.startswith("1."):
                return command
    pytest.skip("Docker Compose 2 or later is not installed; .ci/run installs it")


def test_compose_accepts_the_files():
    command = compose_command()
    for files, replicas in ((["compose.yaml"], None), (["compose.yaml", "compose.gpu.yaml"], 4)):
        arguments = [*command, *(f"--file={file}" for file in files), "config", "--format=json"]
        output = subprocess.check_output(arguments, cwd=ROOT, env=os.environ | {"GPUS": "4"})
        assert (
            json.loads(output)["services"]["worker"].get("deploy", {}).get("replicas") == replicas
        )


def test_the_manifests_fit_their_schemas_and_workers_can_reach_an_unready_scheduler():
    files = sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
    manifests = [each for file in files for each in yaml.safe_load_all(file.read_text())]
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.32", strict=True)
    specs = {(each["kind"], each["metadata"]["name"]): each["spec"] for each in manifests}
    pods = [
        specs["Deployment", f"octavo-{role}"]["template"]["spec"]
        for role in ("scheduler", "worker")
    ]
    assert [pod["enableServiceLinks"] for pod in pods] == [False, False]
    variables = {each["name"]: each["value"] for each in pods[1]["containers"][0]["env"]}
    host, port = variables["OCTAVO_SCHEDULER"].removeprefix("tcp://").split(":")
    assert specs["Service", host]["publishNotReadyAddresses"]
    assert int(port) in [each["port"] for each in specs["Service", host]["ports"]]


def test_the_schedulers_image_lacks_only_the_workers_libraries():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    everything = {re.match(r"[\w-]+", each)[0] for each in project["project"]["dependencies"]}
    left_out = everything ^ set(project["dependency-groups"]["scheduler"])
    assert left_out == {"torch", "triton", "safetensors", "psutil"}
