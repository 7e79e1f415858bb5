"""The deployment files, as far as they can be checked without a container engine."""

import json
import os
import re
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.support.containers import compose_command

ROOT = Path(__file__).parents[2]


def services(*files, **variables):
    command = compose_command() or pytest.skip(
        "Docker Compose 2 is not installed; .ci/run installs it"
    )
    command = [*command, "--env-file=/dev/null", *(f"--file={file}" for file in files)]
    output = subprocess.check_output(
        [*command, "config", "--format=json"], cwd=ROOT, env=os.environ | variables
    )
    return json.loads(output)["services"]


def test_compose_accepts_the_files():
    for files, replicas in ((["compose.yaml"], None), (["compose.yaml", "compose.gpu.yaml"], 4)):
        assert services(*files, GPUS="4")["worker"].get("deploy", {}).get("replicas") == replicas


def test_gpu_workers_share_out_the_hosts_cores_and_memory():
    settings = services("compose.yaml", "compose.gpu.yaml", GPUS="4")["worker"]["environment"]
    assert (settings["OCTAVO_WORKERS_ON_HOST"], settings["OCTAVO_THREADS"]) == ("4", "")


def test_a_gpu_worker_keeps_tritons_cache_in_a_volume():
    (cache,) = re.findall(r"TRITON_CACHE_DIR=(\S+)", (ROOT / "Dockerfile").read_text())
    volumes = services("compose.yaml", "compose.gpu.yaml")["worker"]["volumes"]
    assert {"/models", "/run/octavo", cache} == {each["target"] for each in volumes}
    deployment = next(yaml.safe_load_all((ROOT / "deploy/kubernetes/workers.yaml").read_text()))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert cache in [each["mountPath"] for each in container["volumeMounts"]]


@pytest.mark.parametrize(("given", "address"), [("", "127.0.0.1"), ("0.0.0.0", "0.0.0.0")])
def test_compose_publishes_on_loopback_unless_told_otherwise(given, address):
    ports = services("compose.yaml", BIND_ADDRESS=given)["scheduler"]["ports"]
    assert [port["host_ip"] for port in ports] == [address] * 2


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
    for pod in pods:
        hub = {"secretRef": {"name": "octavo-hub", "optional": True}}
        assert hub in pod["containers"][0]["envFrom"]
    assert "/dev/shm" in [each["mountPath"] for each in pods[1]["containers"][0]["volumeMounts"]]
    assert specs["Deployment", "octavo-worker"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 1
    variables = {each["name"]: each["value"] for each in pods[1]["containers"][0]["env"]}
    host, port = variables["OCTAVO_SCHEDULER"].removeprefix("tcp://").split(":")
    assert specs["Service", host]["publishNotReadyAddresses"]
    assert int(port) in [each["port"] for each in specs["Service", host]["ports"]]


def test_the_images_install_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    everything = {re.match(r"[\w-]+", each)[0] for each in project["project"]["dependencies"]}
    groups = project["dependency-groups"]
    assert everything == {*groups["scheduler"], *groups["worker"], "triton"}  # torch brings that


def test_the_gpu_patch_fits_the_workers_manifest():
    deployment = next(yaml.safe_load_all((ROOT / "deploy/kubernetes/workers.yaml").read_text()))
    patch = yaml.safe_load((ROOT / "deploy/kubernetes/patches/gpu.yaml").read_text())
    (container,), (changes,) = (
        d["spec"]["template"]["spec"]["containers"] for d in (deployment, patch)
    )
    assert container["name"] == changes["name"]
    container.update(changes)
    kubernetes_validate.validate(deployment, "1.32", strict=True)


def test_the_schedulers_state_is_in_a_volume_and_the_teams_patch_fits():
    scheduler = services("compose.yaml")["scheduler"]
    assert scheduler["environment"]["OCTAVO_STATE_DIR"] in [
        v["target"] for v in scheduler["volumes"]
    ]
    manifests = ROOT / "deploy/kubernetes"
    deployment, claim, *_ = yaml.safe_load_all((manifests / "scheduler.yaml").read_text())
    (container,) = (pod := deployment["spec"]["template"]["spec"])["containers"]
    (folder,) = [each["value"] for each in container["env"] if each["name"] == "OCTAVO_STATE_DIR"]
    (name,) = [each["name"] for each in container["volumeMounts"] if each["mountPath"] == folder]
    volume = {"name": name, "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
    assert volume in pod["volumes"]

    patch = yaml.safe_load((manifests / "patches/teams.yaml").read_text())["spec"]["template"][
        "spec"
    ]
    (changes,) = patch["containers"]
    added, deleted = changes["env"]
    assert deleted["name"] in [each["name"] for each in container["env"]]
    container.update(changes, env=[added])
    pod["volumes"] = patch["volumes"]
    kubernetes_validate.validate(deployment, "1.32", strict=True)


@pytest.mark.parametrize("package", ["numpy", "torch", "triton"])
def test_what_tritons_interpreter_depends_on_is_pinned(package):
    """Triton 3.6 fails with numpy 2.5, so the tests must not drift onto another pair."""
    pin = f"{package}=={metadata.version(package).partition('+')[0]}"
    assert pin in (ROOT / "constraints.txt").read_text().split()


def test_the_client_has_the_version_and_the_floors_of_the_full_package():
    full, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert client["version"] == full["version"]
    assert set(client["dependencies"]) < set(full["dependencies"])
