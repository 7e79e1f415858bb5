"""Each refusal of the Hub's is told by its status and with advice, wherever in a start it comes."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.mock_hub import hub_of, hub_served_by

ADVICE = {
    "401 Unauthorized": "set HF_TOKEN",
    "403 Forbidden": "check that HF_TOKEN may read this model",
    "429 Too Many Requests": "wait a few minutes",
    "500 Internal Server Error": "try again later",
    "503 Service Unavailable": "try again later",
}
# A model is named after the status, and after the part of the requests that get it.
PLACES = {
    "config": "config.json",
    "listing": "/api/",
    "tokenizer": "tokenizer.json",
    "weights": "model.safetensors",
    "body": "GET /",
    "gguf": ".gguf",
    "adapter": "/api/",
}
# One process for all the cases, since huggingface_hub reads HF_ENDPOINT as it is imported.
PROGRAM = """
import json, sys, time
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Model
from octavo_scheduler.adapter_room import Room
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model_files
from octavo_scheduler.frontend.adapters import reader
from octavo_worker.loading.checkpoint import Checkpoint

time.sleep = lambda _: None  # between the library's retries
said = {}
for name in sys.argv[1:]:
    try:
        if name.endswith("adapter"):
            reader.find(name, Room(), Model())
        model = name + "/model.gguf" * name.endswith("gguf")
        files = model_files.read(SchedulerConfig(model=model))
        Checkpoint(files.source, files.revision, files.settings)
    except FatalError as error:
        said[name] = str(error)
print(json.dumps(said))
"""


@pytest.fixture(scope="module")
def said(tiny_llama, tmp_path_factory):
    names = [f"s{status[:3]}/{place}" for status in ADVICE for place in PLACES]
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("hub") / "model")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))

    class Hub(hub_of(folder)):
        def refusal(self):
            name = next((name for name in names if name in self.path), None)
            if name and PLACES[name.partition("/")[2]] in self.requestline:
                return int(name[1:4]), {"X-Error-Message": "Not today"}
            return None

    with hub_served_by(Hub, tmp_path_factory.mktemp("home")) as settings:
        command = [sys.executable, "-c", PROGRAM, *names, "s200/sound"]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("status", ADVICE)
def test_a_refusal_gives_its_status_and_what_to_do(said, status, place):
    message = said[f"s{status[:3]}/{place}"]
    assert status in message and ADVICE[status] in message
    assert "connection" not in message and "\n" not in message


def test_the_host_and_its_own_words_are_given(said):
    assert "127.0.0.1 answered 403 Forbidden (Not today): " in said["s403/config"]
    assert "s200/sound" not in said
