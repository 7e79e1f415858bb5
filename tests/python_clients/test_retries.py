"""The Python clients retry what docs/api.md says to retry, and resume a broken stream."""

import asyncio
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from octavo import AsyncClient, Client, Error, retries
from octavo_common.protos import generation_pb2 as pb
from tests.support.breaker import breaking, listening
from tests.support.servers import free_port, octavo, random_prompt, wait_until

OPTIONS = {"n": 2, "max_tokens": 30, "seed": 1, "logprobs": True, "ignore_eos": True}
OPTIONS |= {"prompt_logprobs": True, "top_logprobs": 20, "return_token_ids": True}


class Failing(grpc.GenericRpcHandler):
    """Gives each call the next of its failures, and then answers."""

    def __init__(self, *failures):
        self._failures, self.num_calls = iter(failures), 0

    def service(self, _details):
        def answer(_request, context):
            self.num_calls += 1
            for code, reason, wait_ms in self._failures:
                status = status_pb2.Status(code=grpc.StatusCode[code].value[0], message="no")
                if reason:
                    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason))
                if wait_ms:
                    delay = {"seconds": wait_ms // 1000, "nanos": wait_ms % 1000 * 10**6}
                    status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
                context.abort_with_status(rpc_status.to_status(status))
            yield pb.GenerateResponse(id="ok", usage={}).SerializeToString()

        return grpc.unary_stream_rpc_method_handler(answer)


def call(kind, address, prompt="one", settings=None, **options):
    """The replies of one call, by each of the four ways to make it."""

    async def in_loop():
        async with AsyncClient(address, **settings or {}) as client:
            if kind == "async stream":
                return [reply async for reply in client.stream(prompt, **options)]
            return [await client.generate(prompt, **options)]

    if kind.startswith("async"):
        return asyncio.run(in_loop())
    with Client(address, **settings or {}) as client:
        return (
            list(client.stream(prompt, **options))
            if kind == "stream"
            else [client.generate(prompt, **options)]
        )


KINDS = ["unary", "stream", "async unary", "async stream"]
RETRIED = [
    ("UNAVAILABLE", "SHUTTING_DOWN", 0),
    ("UNAVAILABLE", "NO_WORKERS", 0),
    ("UNAVAILABLE", "", 0),
    ("CANCELLED", "", 0),
    ("UNKNOWN", "", 0),
    ("RESOURCE_EXHAUSTED", "QUEUE_FULL", 10),
    ("RESOURCE_EXHAUSTED", "RATE_LIMITED", 10),
]
FINAL = [
    ("INTERNAL", "CRASHES_WORKERS", 0),
    ("RESOURCE_EXHAUSTED", "SLOW_READER", 0),
    ("RESOURCE_EXHAUSTED", "", 0),
    ("RESOURCE_EXHAUSTED", "RATE_LIMITED", 3_600_000),
    ("FAILED_PRECONDITION", "CANNOT_RESUME", 0),
    ("UNAUTHENTICATED", "BAD_KEY", 0),
]


@pytest.mark.parametrize("kind", KINDS)
def test_which_errors_are_retried(kind):
    for failure in RETRIED:
        with listening(Failing(failure)) as server:
            assert (call(kind, server.address)[0].id, server.num_calls) == ("ok", 2)
    for failure in FINAL:
        with listening(Failing(failure)) as server, pytest.raises(Error) as caught:
            call(kind, server.address)
        assert (caught.value.code, caught.value.reason, server.num_calls) == (*failure[:2], 1)


@pytest.mark.parametrize("kind", KINDS)
def test_retries_end_at_the_deadline_or_else_after_retry_for(kind):
    with listening(Failing(*RETRIED[:1] * 99)) as server, pytest.raises(Error) as caught:
        call(kind, server.address, settings={"retry_for": 0.2})
    assert caught.value.reason == "SHUTTING_DOWN" and server.num_calls < 6
    with listening(Failing(*RETRIED[:2])) as server:
        assert call(kind, server.address, settings={"retry_for": 0}, timeout=60)
    with listening(Failing(("RESOURCE_EXHAUSTED", "QUEUE_FULL", 40_000))) as server:
        with pytest.raises(Error) as caught:
            call(kind, server.address, timeout=30)
        assert (caught.value.retry_after, server.num_calls) == (40, 1)


def test_a_call_that_is_cut_off_whenever_it_has_run_for_long_is_given_up(monkeypatch):
    monkeypatch.setattr(retries, "_SERVED_SECONDS", 0)
    with listening(Failing(*[("UNAVAILABLE", "", 0)] * 99)) as server, pytest.raises(Error):
        call("unary", server.address, settings={"retry_for": math.inf})
    assert server.num_calls == 6


def test_only_a_stream_that_has_begun_waits_out_any_rate_limit():
    attempts = retries.Attempts(retries.Patience(60), None)
    limited = Error("no", "RESOURCE_EXHAUSTED", "RATE_LIMITED", retry_after=500)
    with pytest.raises(Error):
        attempts.delay_after(limited)
    attempts.note_progress()
    assert attempts.delay_after(limited) > 500


def test_a_command_says_that_it_is_trying_again():
    with listening(Failing(RETRIED[0], FINAL[-1])) as server:
        said = octavo("generate", "one", "--address", server.address).stderr.decode()
    assert said.count("trying again") == 1


@contextmanager
def closing_port():
    """It accepts connections, and closes each at once."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def close_each():
            with pytest.raises(OSError):
                while True:
                    listener.accept()[0].close()

        (thread := threading.Thread(target=close_each)).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_that_was_never_reached_fails_at_once(tiny, kind, monkeypatch):
    monkeypatch.setattr(Client, "_pause", None)
    monkeypatch.setattr(AsyncClient, "_pause", None)
    with closing_port() as closes:
        for address in (f"127.0.0.1:{free_port()}", closes, tiny.http_address):
            with pytest.raises(Error, match="UNAVAILABLE"):
                call(kind, address)


def test_closing_the_client_ends_a_call_that_waits_to_retry():
    with listening(Failing(("RESOURCE_EXHAUSTED", "RATE_LIMITED", 3_600_000))) as server:
        with ThreadPoolExecutor(1) as pool, Client(server.address, retry_for=10**6) as client:
            waiting = pool.submit(client.generate, "one")
            wait_until(lambda: server.num_calls)
        assert isinstance(waiting.exception(30), Error) and server.num_calls == 1


@pytest.mark.parametrize("kind", ["stream", "async stream"])
@pytest.mark.parametrize("num_messages", [3, 7])
def test_a_stream_that_breaks_again_and_again_gives_everything_once(tiny, kind, num_messages):
    def whole(replies):
        choices = [[c for r in replies for c in r.choices if c.index == i] for i in range(2)]
        return (
            [("".join(c.text for c in cs), [e for c in cs for e in c.logprobs]) for cs in choices],
            [entry for r in replies for entry in (*r.prompt_token_ids, *r.prompt_logprobs)],
            [reply.usage.completion_tokens for reply in replies if reply.usage],
        )

    prompt = random_prompt(120)  # its logprobs fill two messages
    expected = whole(call(kind, tiny.address, prompt, **OPTIONS))

    def has_broken():
        with breaking(tiny, num_messages) as proxy:
            assert whole(call(kind, proxy.address, prompt, **OPTIONS)) == expected
        return proxy.num_calls > 1

    wait_until(has_broken)  # a front end that lags may fit the answer in too few messages to break


def test_a_break_within_the_prompts_logprobs_repeats_none_of_them(tiny):
    prompt = random_prompt(200)
    (expected,) = call("unary", tiny.address, prompt, **OPTIONS)
    with breaking(tiny, 2) as proxy, Client(proxy.address) as client:
        replies = client.stream(prompt, **OPTIONS)
        received = [next(replies), next(replies)]
        proxy.num_messages = 99
        received += replies
    assert not received[1].choices and proxy.num_calls == 2
    assert [
        entry for each in received for entry in each.prompt_logprobs
    ] == expected.prompt_logprobs
