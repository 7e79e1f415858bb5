import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from octavo_common import wire
from octavo_common.protos import generation_pb2, worker_pb2
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub
from tests.support import puppet
from tests.support.servers import fails, joined, random_prompt, request, run, wait_until

PROMPT = random_prompt(5)


def test_reflection_describes_the_services(tiny):
    database = ProtoReflectionDescriptorDatabase(tiny.channel)
    assert {"octavo.v1.AdminService", "grpc.health.v1.Health"} < set(database.get_services())
    service = DescriptorPool(database).FindServiceByName("octavo.v1.GenerationService")
    assert [m.name for m in service.methods] == [
        "Generate",
        "StreamGenerate",
        "Tokenize",
        "Detokenize",
        "GetModel",
    ]


def test_a_taken_address_fails_before_the_model_is_read(tiny):
    with run("serve", "/no/such/model", grpc_port=tiny.address.split(":")[1]) as second:
        assert f"cannot listen on {tiny.address}" in second.failure()
    with run("scheduler", "/no/such/model", grpc_port=0, worker_bind=tiny.worker_address) as second:
        assert "--worker-bind" in second.failure()
    with run("scheduler", "/no/such/model", http_port=tiny.http_address.split(":")[1]) as second:
        assert "--http-port" in second.failure()
    assert tiny.generate(PROMPT).usage.completion_tokens == 8


def test_a_message_above_the_limit_is_refused(tiny):
    with pytest.raises(grpc.RpcError, match="larger than max") as caught:
        tiny.generate("x" * 9_000_000)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_keepalive_pings_do_not_end_a_long_unary_call(bare, worker):
    pings = {"grpc.keepalive_time_ms": 100, "grpc.http2.max_pings_without_data": 0}
    with grpc.insecure_channel(bare.address, list(pings.items())) as channel:
        call = GenerationServiceStub(channel).Generate.future(request(PROMPT, max_tokens=1))
        with pytest.raises(grpc.FutureTimeoutError):
            call.result(timeout=5)  # by default, a server hangs up at the third ping
        worker.answer(5)
        assert call.result().choices[0].token_ids == [5]


def test_a_reply_above_4_mb(tiny):
    reply = tiny.generate(PROMPT, n=20, max_tokens=600, logprobs=True, top_logprobs=20)
    assert reply.ByteSize() > 4 << 20


def test_health_and_streams_go_on_while_5_mb_are_tokenized(smollm):
    text = ("-" * 64 + " ") * 77_000  # few enough tokens to be tokenized whole
    big, rounds = smollm.api.Tokenize.future(generation_pb2.TokenizeRequest(prompt=text)), 0
    while not big.done():
        assert smollm.is_healthy() and joined(smollm.stream("one", max_tokens=1)).token_ids
        rounds += 1
    assert len(big.result().token_ids) >= 77_000
    assert rounds > 3


def test_a_message_that_is_not_protobuf_is_refused(tiny):
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "UTF-8"):
        tiny.channel.unary_unary("/octavo.v1.GenerationService/Generate")(b"\x1a\x02\xe9\xe9")
    with fails("INVALID_ARGUMENT", "UNKNOWN_FIELD"):
        tiny.channel.unary_unary("/octavo.v1.GenerationService/GetModel")(b"\x08\x01")


def test_a_reader_that_pauses_loses_nothing(tiny):
    settings = {"max_tokens": 1000, "logprobs": True, "top_logprobs": 20}
    paused = tiny.stream(PROMPT, **settings)
    head = next(paused)
    expected = tiny.choice(PROMPT, **settings)
    assert joined([head, *paused]) == expected


def test_garbage_on_the_worker_socket_is_dropped_and_logged(bare, worker):
    with puppet.connect(bare) as stranger:
        stranger.socket.send(b"\xff\xff")
        stranger.socket.send_multipart([b"a", b"b"])
        stranger.send(result=worker_pb2.StepResult())
        wait_until(lambda: len(bare.process.events("dropped a message")) == 3)
    call = bare.start(PROMPT, max_tokens=1)
    worker.answer(5)
    assert call.result().choices[0].token_ids == [5]


def test_another_protocol_version_is_refused(bare):
    with puppet.connect(bare) as stranger:
        stranger.send(hello=worker_pb2.Hello(protocol_version=99))
        dismissal = stranger.receive().dismissal
    assert f"version 99 and the scheduler {wire.PROTOCOL_VERSION}" in dismissal.reason
    assert not dismissal.may_rejoin


@pytest.mark.parametrize("token_ids", [b"odd", (300).to_bytes(4, "little")])
def test_a_malformed_result_costs_the_worker_and_not_the_request(bare, token_ids):
    call = bare.start(PROMPT, max_tokens=1)
    with puppet.join(bare) as broken:
        broken.send(result=worker_pb2.StepResult(id=broken.receive().step.id, token_ids=token_ids))
        assert "protocol" in broken.receive().dismissal.reason
    with puppet.join(bare) as worker:
        worker.answer(5)
        assert call.result().choices[0].token_ids == [5]
