"""Traces, as an OTLP receiver on loopback gets them."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from octavo import Client
from tests.support import puppet
from tests.support.servers import free_port, random_prompt, request, run, scheduler, wait_until

pytestmark = pytest.mark.slow

PARENT = "00f067aa0ba902b7"


def traceparent(trace, sampled=True):
    return {"traceparent": f"00-{trace * 32}-{PARENT}-0{int(sampled)}"}


@contextmanager
def grpc_receiver(exports):
    class Receiver(otlp_grpc.TraceServiceServicer):
        def Export(self, export, _context):
            exports.append(export)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop(None)


@contextmanager
def http_receiver(exports):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        server.shutdown()


def phases_of(exports, trace):
    """The request's span, and the names of its children, which must cover it end to end."""
    scopes = [s for export in exports for r in export.resource_spans for s in r.scope_spans]
    spans = [span for scope in scopes for span in scope.spans if span.trace_id.hex() == trace * 32]
    (root,) = [span for span in spans if span.parent_span_id.hex() == PARENT]
    children = [span for span in spans if span.parent_span_id == root.span_id]
    assert (root.name, len(children)) == ("llm_request", len(spans) - 1)
    assert children[0].start_time_unix_nano == root.start_time_unix_nano
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(children))
    assert children[-1].end_time_unix_nano == root.end_time_unix_nano
    return root, [child.name for child in children]


@pytest.mark.parametrize("receiver", [grpc_receiver, http_receiver])
def test_a_trace_continues_the_callers_and_shows_what_befell_the_request(tiny_llama, receiver):
    exports, prompt = [], "three green four"
    proxies = dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{free_port()}")
    with (
        receiver(exports) as endpoint,
        scheduler(tiny_llama, otlp_traces_endpoint=endpoint, env=os.environ | proxies) as server,
    ):
        first = server.start(random_prompt(60), max_tokens=40)
        wait_until(lambda: server.stats().num_waiting == 1)
        message = request(random_prompt(60, 1), max_tokens=60)
        unlucky = server.api.Generate.future(message, metadata=[*traceparent("a").items()])
        wait_until(lambda: server.stats().num_waiting == 2)
        with puppet.join(server, num_blocks=10) as worker:
            worker.answer_until(lambda: server.num_requests() == 1, 5)
            assert first.result()
            count = server.metric("generation_tokens_total")  # a pause lasts until the next token
            worker.answer_until(lambda: server.metric("generation_tokens_total") > count, 5)
        with server.worker(num_blocks=64), Client(server.address) as client:
            unlucky.result()
            reply = client.generate(
                prompt, max_tokens=4, ignore_eos=True, metadata=traceparent("b")
            )
            client.generate(prompt, max_tokens=1, metadata=traceparent("c", sampled=False))
            client.generate(prompt, max_tokens=1, metadata={"traceparent": "garbled"})
            with closing(HTTPConnection(server.http_address)) as connection:
                body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 4}
                connection.request(
                    "POST", "/v1/chat/completions", json.dumps(body), traceparent("d")
                )
                assert connection.getresponse().status == 200
        server.process.popen.terminate()  # which sends the last spans
        assert server.process.popen.wait(30) == 0
        assert "b" * 32 in [line["trace_id"] for line in server.process.events("request ended")]

    plain = ["queue", "prefill", "decode"]
    assert phases_of(exports, "a")[1] == [*plain, "preempted", "decode", "moving", "decode"]
    assert phases_of(exports, "b")[1] == phases_of(exports, "d")[1] == plain
    attributes = {each.key: each.value for each in phases_of(exports, "b")[0].attributes}
    assert attributes["gen_ai.request.id"].string_value == reply.id
    for name in ("completion_tokens", "output_tokens"):
        assert attributes[f"gen_ai.usage.{name}"].int_value == 4
    assert attributes["gen_ai.usage.input_tokens"].int_value == reply.usage.prompt_tokens
    assert attributes["octavo.team"].string_value == "default"
    sent = b"".join(export.SerializeToString() for export in exports)
    assert b"green" not in sent and bytes.fromhex("c" * 32) not in sent


@pytest.mark.parametrize(
    ("url", "tls"), [("http://{}", False), ("{}", True), ("http://me:hunter2@{}/v1/traces", False)]
)
def test_a_receiver_that_is_away_costs_a_warning_that_holds_no_secret(tiny_llama, url, tls):
    address = f"127.0.0.1:{free_port()}"
    endpoint = url.format(address)
    soon = {"OTEL_BSP_SCHEDULE_DELAY": "50", "OTEL_EXPORTER_OTLP_HEADERS": "Bearer hunter2"}
    with scheduler(tiny_llama, otlp_traces_endpoint=endpoint, env=os.environ | soon) as server:
        with puppet.join(server) as worker:
            for _ in range(2):
                call = server.start([5], max_tokens=1)
                worker.answer(5)
                assert call.result().choices
                wait_until(lambda: "Transient error" in server.process.output())
        server.process.popen.terminate()
        assert server.process.popen.wait(30) == 0
        assert all(line.startswith("{") for line in server.process.output().splitlines())
        assert "hunter2" not in server.process.output()
        warnings = server.process.events("tracing failed")
        assert {(line["endpoint"], line["tls"]) for line in warnings} == {(address, tls)}


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("ftp://127.0.0.1", "it must look like"),
        ("me:hunter2@127.0.0.1:9", "gRPC takes no password"),
    ],
)
def test_a_bad_endpoint_is_refused_at_start(tiny_llama, tmp_path, url, words):
    options = {"otlp_traces_endpoint": url, "worker_bind": f"ipc://{tmp_path}/link"}
    with run("scheduler", tiny_llama, **options) as process:
        assert f"--otlp-traces-endpoint: {words}" in process.failure()
        assert "hunter2" not in process.output()
