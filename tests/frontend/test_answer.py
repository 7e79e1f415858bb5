import asyncio
import json
from array import array

import pytest

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend import model
from octavo_scheduler.frontend.http.reply import whole
from octavo_scheduler.frontend.output import unread_limit
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.frontend.pacer import Pacer, Work
from octavo_scheduler.frontend.request import CallInfo, TextRequest
from octavo_scheduler.outputs import FinishReason
from octavo_scheduler.params import Params
from octavo_scheduler.request import Request


@pytest.fixture(scope="module")
def served(tiny_llama):
    return model.load(SchedulerConfig(model=str(tiny_llama)))


def answer_with(served, tokens):
    request = Request("id", 0, array("i", [5]), [], Params(9999), "prompt", True)
    answer = Answer(TextRequest(request), CallInfo(), served, Pacer())
    for token in tokens:
        answer.add_token(0, token, b"", None, None)
    return answer


def test_a_reader_that_lags_gets_the_tokens_since_its_last_message(served):
    text = "one 日本語 two"
    first, *middle, last = served.tokenizer.encode(text, add_special_tokens=False)

    async def read():
        answer = answer_with(served, [first])
        stream = answer.messages(eager=True)
        messages = [await anext(stream)]
        for token in middle:
            answer.add_token(0, token, b"", None, None)
        answer.add_token(0, last, b"", FinishReason.LENGTH, None)
        return [message.choices[0] for message in messages + [each async for each in stream]]

    pieces = asyncio.run(read())
    assert [list(piece.token_ids) for piece in pieces] == [[first], [*middle, last]]
    assert "".join(piece.text for piece in pieces) == f" {text}"  # the tokenizer adds a space


@pytest.mark.parametrize(("count", "streams_for_each_call"), [(100, 8), (700, 4)])
def test_the_pacer_keeps_turns_short_and_shares_the_time(count, streams_for_each_call):
    cheap, costly = Work.STREAMING, Work.START_OR_END
    costs = {cheap: 1, costly: 4}
    order = []
    turn = 0

    async def work(pacer, kind):
        await pacer.wait(kind)
        order.append((turn, kind))

    async def run():
        nonlocal turn
        pacer = Pacer(clock=lambda: sum(costs[kind] for _, kind in order))
        for _ in range(20):  # time that one kind has had alone is not held against it
            await work(pacer, cheap)
        tasks = [asyncio.create_task(work(pacer, kind)) for kind in [costly, cheap] * count]
        await asyncio.sleep(0)
        tasks[5].cancel()
        while len(order) < 20 + 2 * count - 1:
            turn += 1
            await asyncio.sleep(0)

    asyncio.run(run())
    turns, kinds = zip(*order[20:], strict=True)
    assert len(set(turns)) == len(turns)
    assert abs(kinds[:90].count(costly) - 90 / (1 + streams_for_each_call)) <= 1


def test_stalled_whole_replies_are_given_up_until_the_rest_fit_the_front_ends_limit(monkeypatch):
    monkeypatch.setattr(whole, "STALLED_SECONDS", 0.01)
    config = SchedulerConfig(max_unread_output=1000)
    body = {"text": "x" * 900}  # 17 of them fit

    async def run():
        reads_again = asyncio.Event()
        received = []

        async def send(message):
            if "body" in message:
                await reads_again.wait()
                received.append(json.loads(message["body"]))

        async def serve():
            reply = whole.WholeReply(config, Pacer())
            await reply.encode(body)
            return await reply.send(send)

        outcomes = []
        for finished in asyncio.as_completed([serve() for _ in range(20)]):
            outcomes.append(await finished)
            if len(outcomes) == 3:
                reads_again.set()
        assert outcomes == [False] * 3 + [True] * 17
        assert received == [body] * 17

    asyncio.run(run())


def test_size_alone_ends_no_answer_until_the_front_ends_own_limit_and_then_the_largest(served):
    config = SchedulerConfig(max_unread_output=100)
    small, large = answer_with(served, [5] * 100), answer_with(served, [5] * 300)
    assert unread_limit.over_limit([small, large], config) == []
    large.add_token(0, 5, b"", None, None)
    assert unread_limit.over_limit([small, large], config) == [large]

    large.discard_unread(unread_limit.error(config))
    assert large.num_unread_bytes == 0
    with pytest.raises(RequestError) as caught:
        asyncio.run(anext(large.messages(eager=True)))
    assert caught.value.reason is Reason.SLOW_READER
