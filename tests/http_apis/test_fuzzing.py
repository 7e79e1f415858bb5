"""Arbitrary requests get results or refusals, and change no bit of a stream beside them."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_common.protos import generation_pb2 as pb
from tests.support.servers import joined, random_prompt, wait_until

pytestmark = pytest.mark.slow

_REFUSALS = {
    ("INVALID_ARGUMENT", "INVALID_FIELD"),
    ("INVALID_ARGUMENT", "CONTEXT_LENGTH_EXCEEDED"),
    ("NOT_FOUND", "MODEL_NOT_FOUND"),
}
_SCALARS = {
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_BYTES: st.binary(max_size=12),
    Field.TYPE_ENUM: st.integers(0, 4),
    Field.TYPE_FLOAT: st.floats(0, 1, width=32) | st.floats(width=32),
    Field.TYPE_INT32: st.integers(0, 4) | st.integers(-(2**31), 2**31 - 1),
    Field.TYPE_INT64: st.integers(-(2**63), 2**63 - 1),
    Field.TYPE_STRING: st.text(max_size=12),
}


def messages(descriptor):
    """From the descriptor, so a new field is covered at once. Few are set, or all would fail."""
    fields = {field.name: values(field) for field in descriptor.fields}
    names = st.sets(st.sampled_from(list(fields)), max_size=3)
    return names.flatmap(lambda some: st.fixed_dictionaries({n: fields[n] for n in sorted(some)}))


def values(field):
    kind = field.message_type
    if kind and kind.name == "Struct":
        return st.dictionaries(st.text(max_size=9), st.none() | st.text() | st.floats(), max_size=2)
    if kind and kind.GetOptions().map_entry:
        return st.dictionaries(*map(values, kind.fields), max_size=3)
    one = messages(kind) if kind else _SCALARS[field.type]
    return st.lists(one, max_size=3) if field.is_repeated else one


@contextmanager
def beside_a_stream(server):
    def stream():
        options = {"temperature": 1, "seed": 3, "logprobs": True, "max_tokens": 200}
        return joined(list(server.stream(random_prompt(30), **options)))

    def repeat():
        assert stream() == alone
        while not is_over.is_set():
            assert stream() == alone

    alone, is_over = stream(), threading.Event()
    workers = [worker.id for worker in server.stats().workers]
    with ThreadPoolExecutor() as pool:
        streams = pool.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
        streams.result()
    wait_until(server.is_idle)
    assert [worker.id for worker in server.stats().workers] == workers
    assert "Traceback" not in server.process.output()


def test_arbitrary_grpc_requests(tiny):
    answered = []

    @settings(max_examples=400)
    @given(messages(pb.GenerateRequest.DESCRIPTOR))
    def check(fields):
        request = pb.GenerateRequest(prompt="one", stopping={"max_tokens": 5})
        request.MergeFrom(pb.GenerateRequest(**fields))
        try:
            reply = tiny.api.Generate(request, timeout=60)
        except grpc.RpcError as error:
            info = error_details_pb2.ErrorInfo()
            rpc_status.from_call(error).details[0].Unpack(info)
            assert (error.code().name, info.reason) in _REFUSALS, error
        else:
            assert reply.choices and all(choice.finish_reason for choice in reply.choices)
            answered.append(request)

    with beside_a_stream(tiny):
        check()
    assert len(answered) > 80


def test_schemathesis_gets_no_server_error(tiny, tmp_path):
    # An arbitrary name is always another model's, and would hide all that lies behind that check.
    schema = json.loads(tiny.http("/openapi.json")[1])
    for name, body in schema["components"]["schemas"].items():
        if name.endswith("Body"):
            body["properties"]["model"] = {"enum": [""]}
    (tmp_path / "api.json").write_text(json.dumps(schema))
    command = [Path(sys.executable).with_name("schemathesis"), "run", "api.json", "--seed=1"]
    command += [f"--url=http://{tiny.http_address}", "--checks=not_a_server_error"]
    command += ["--phases=coverage,fuzzing", "--max-examples=60", "--suppress-health-check=all"]
    with beside_a_stream(tiny):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout[-5000:]
    assert [e for e in tiny.process.events("request ended") if e["completion_tokens"] == 16]
