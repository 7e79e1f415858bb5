"""The callers in examples/, and the code in the README and the manual, run as they are written."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.breaker import breaking
from tests.support.servers import chat, free_port, need

ROOT = Path(__file__).parents[2]


def need_npm_registry():
    command = ["npm", "ping", "--json", "--fetch-retries=0", "--fetch-timeout=20000"]
    reply = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    code = reply.get("error", {}).get("code")
    if code in (
        "ENOTFOUND",
        "EAI_AGAIN",
        "ECONNREFUSED",
        "ENETUNREACH",
        "ETIMEDOUT",
        "FETCH_ERROR",
    ):
        pytest.skip(f"the npm registry cannot be reached ({code})")


def output(command, folder, stdin="", **environment):
    done = subprocess.run(
        command,
        input=stdin,
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("language", ["python", "node", "grpcurl"])
def test_an_example_needs_only_the_protos(smollm, tmp_path, language):
    for name in ("examples", "protos"):
        shutil.copytree(ROOT / name, tmp_path / name)
    folder = tmp_path / "examples" / language
    command = [sys.executable, "generate.py"]
    if language == "node":
        need("npm")
        need_npm_registry()
        output(["npm", "install", "--no-audit", "--no-fund"], folder)
        command = ["node", "generate.js"]
    elif language == "grpcurl":
        need("grpcurl")
        command = ["./generate.sh"]
    said = output(command, folder, OCTAVO_ADDRESS=smollm.address)
    text = json.loads(said)["choices"][0]["text"] if language == "grpcurl" else said[:-1]
    assert (
        text
        == smollm.choice(
            None, chat=chat("Name three rivers."), max_tokens=40, ignore_eos=False
        ).text
    )


@pytest.mark.slow
def test_the_go_example_reads_an_errors_details_and_resumes(smollm, tmp_path):
    for program in ("go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc"):
        need(program)
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(ROOT / "examples/go", tmp_path / "src/example")
    output(["./stubs.sh"], folder)
    # With Debian's copies of the libraries, so that no module is downloaded.
    output(["go", "build"], folder, GO111MODULE="off", GOPATH=f"{tmp_path}:/usr/share/gocode")
    expected = smollm.choice(None, chat=chat("Name three rivers."), max_tokens=40, ignore_eos=False)
    assert output(["./example"], folder, OCTAVO_ADDRESS=smollm.address) == expected.text + "\n"
    with breaking(smollm, 9) as proxy:
        assert output(["./example"], folder, OCTAVO_ADDRESS=proxy.address) == expected.text + "\n"
    assert proxy.num_calls > 1
    nowhere = {"OCTAVO_ADDRESS": f"127.0.0.1:{free_port()}"}
    unreached = subprocess.run([folder / "example"], env=nowhere, capture_output=True)
    assert (unreached.returncode, len(unreached.stderr.splitlines())) == (1, 1)
    refused = subprocess.run(
        [folder / "example", "99999"], env={"OCTAVO_ADDRESS": smollm.address}, capture_output=True
    )
    details = b"domain=octavo reason=CONTEXT_LENGTH_EXCEEDED field=stopping.max_tokens"
    assert (refused.returncode, refused.stderr.splitlines()[1:]) == (1, [details])


def test_protocs_own_output_imports_beside_octavo(tiny, tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/protos"]
    output(
        [*protoc, "--python_out=.", "--grpc_python_out=.", "octavo/v1/generation.proto"], tmp_path
    )
    program = f"""
import grpc, octavo
from octavo.v1 import admin_pb2, admin_pb2_grpc, generation_pb2, generation_pb2_grpc
stub = generation_pb2_grpc.GenerationServiceStub(grpc.insecure_channel("{tiny.address}"))
print(stub.GetModel(generation_pb2.GetModelRequest()).architecture, octavo.Client.__name__)
"""
    assert output([sys.executable, "-c", program], tmp_path) == "llama Client\n"


def test_the_extraction_service_and_the_tool_loop(smollm):
    def run(name, text=""):
        return output(
            [sys.executable, name], ROOT / "examples/python", text, OCTAVO_ADDRESS=smollm.address
        )

    contact = json.loads(run("extract.py", "Kenji is a 52-year-old baker from Osaka.\n\n"))
    assert contact == {"name": "Kenji", "age": 52, "city": "Osaka"}
    call, answer = run("tool_loop.py").splitlines()
    assert call == 'get_weather({"city": "Lima"})' and "17 degrees" in answer


def blocks():
    """All of the Python, and the shell that calls a running server."""
    names = ["clients", "agents", "structured-output", "tools", "batches"]
    for page in (ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in names)):
        found = re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL)
        for number, (language, code) in enumerate(found):
            if language == "python" or ("127.0.0.1" in code and "pip install" not in code):
                marks = [pytest.mark.slow] * ("LLM(" in code)  # it starts a server of its own
                yield pytest.param(language, code, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.parametrize(("language", "code"), list(blocks()))
def test_the_code_in_the_docs_runs(smollm, tmp_path, language, code):
    for program in set(re.findall(r"^(grpcurl|curl) ", code, re.MULTILINE)):
        need(program)
    code = code.replace("127.0.0.1:50051", smollm.address).replace(
        "127.0.0.1:8000", smollm.http_address
    )
    command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
    said = output(command, tmp_path, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert said.strip() and '"error"' not in said
