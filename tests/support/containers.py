"""The project's compose.yaml on a real engine, and a base image for hosts with no registry."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.servers import Server, free_port, wait_until

ROOT = Path(__file__).parents[2]
BASE_IMAGE = "octavo-test-base"
_PACKAGES = "python3,python3-venv,python3-dev,python-is-python3,ca-certificates"
_PASSED_ON = ("PIP_INDEX_URL", "PIP_DEFAULT_TIMEOUT", "HF_ENDPOINT", "HF_HUB_")


def output(*command, **settings):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **settings
    )
    assert done.returncode == 0, f"{command}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def succeeds(*command, **settings):
    return (
        bool(shutil.which(command[0]))
        and not subprocess.run(command, capture_output=True, **settings).returncode
    )


def compose_command():
    """Version 1 is still common under the same name, and cannot read these files."""
    for command in (["docker-compose"], ["docker", "compose"]):
        if succeeds(*command, "version") and not output(*command, "version", "--short").startswith(
            "1."
        ):
            return command
    return None


def base_image():
    """BASE_IMAGE; or one made with debootstrap, if that can run; or None for the default."""
    if "BASE_IMAGE" in os.environ or os.geteuid() or not shutil.which("debootstrap"):
        return os.environ.get("BASE_IMAGE")
    if succeeds("docker", "image", "inspect", BASE_IMAGE):
        return BASE_IMAGE
    # A container needs this host's mirrors and certificates, which the environment names.
    variables = {k: v for k, v in os.environ.items() if k.startswith(_PASSED_ON)}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        output("debootstrap", "--variant=minbase", f"--include={_PACKAGES}", "bookworm", root)
        for archive in root.glob("var/cache/apt/archives/*.deb"):
            archive.unlink()
        if certificates := os.environ.get("SSL_CERT_FILE"):
            shutil.copy(certificates, root / "etc/ssl/host.pem")
            variables |= dict.fromkeys(["SSL_CERT_FILE", "PIP_CERT"], "/etc/ssl/host.pem")
        output("tar", "-C", root, "-cf", f"{scratch}/root.tar", ".")
        changes = [f"--change=ENV {name}={value}" for name, value in variables.items()]
        output("docker", "import", *changes, f"{scratch}/root.tar", BASE_IMAGE)
    return BASE_IMAGE


class Stack:
    """A compose project with its own name, image tag and ports, so that it disturbs no other."""

    def __init__(self, folder=ROOT, **variables):
        self.name = f"octavo-test-{os.getpid()}"
        self.files = [folder / "compose.yaml"]
        ours = {"IMAGE_TAG": "test", "BIND_ADDRESS": "127.0.0.1"}
        ours |= {"GRPC_PORT": free_port(), "HTTP_PORT": free_port()}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("OCTAVO_")}
        self.env = (
            inherited | ours | {"OCTAVO_THREADS": "1"} | {k: v for k, v in variables.items() if v}
        )
        self._command = compose_command() or pytest.fail("Docker Compose 2 or later is needed")

    def compose(self, *arguments):
        files = [f"--file={file}" for file in self.files]
        project = [f"--project-name={self.name}", f"--env-file={os.devnull}", *files]
        return output(*self._command, *project, *arguments, env=self.env)

    def build(self):
        """One image at a time, or the classic builder makes their shared layers twice."""
        return self.compose("--parallel=1", "--progress=plain", "build")

    def docker(self, *arguments):
        return output("docker", *arguments, env=self.env)

    def override(self, file, **services):
        file.write_text(json.dumps({"services": services}))
        self.files.append(file)

    def containers(self, service):
        """Their short ids, which are also their host names."""
        return [line[:12] for line in self.compose("ps", "--all", "--quiet", service).split()]

    def inspect(self, container):
        return json.loads(self.docker("inspect", container))[0]

    def health(self, container):
        return self.inspect(container)["State"]["Health"]["Status"]

    def events(self, service, name):
        lines = self.compose("logs", "--no-log-prefix", service).splitlines()
        return [json.loads(line) for line in lines if f'"event": "{name}"' in line]

    def connect(self):
        ports = {kind: f"127.0.0.1:{self.env[f'{kind.upper()}_PORT']}" for kind in ("grpc", "http")}
        server = Server(None, listening=ports | {"workers": None})
        server.use_channel(server.own_connection())
        wait_until(lambda: _is_ready(server), timeout=180)
        return server


def _is_ready(server):
    try:
        return server.http("/ready")[0] == 200
    except OSError:  # the engine accepts connections before the container does
        return False
