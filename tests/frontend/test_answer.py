import asyncio
import json
from array import array
from itertools import groupby
from unittest.mock import Mock

import pytest

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend import model
from octavo_scheduler.frontend.checkpoint import Delivered
from octavo_scheduler.frontend.http.reply import whole
from octavo_scheduler.frontend.output import unread_limit
from octavo_scheduler.frontend.output.resumed_answer import ResumedAnswer
from octavo_scheduler.frontend.pacer import Pacer, Work
from octavo_scheduler.frontend.request import TextOptions, TextRequest
from octavo_scheduler.messages import StopChoice
from octavo_scheduler.outputs import FinishReason
from octavo_scheduler.params import Params
from octavo_scheduler.request import Request
from tests.support.frontend import FedAnswer


@pytest.fixture(scope="module")
def served(tiny_llama):
    return model.load(SchedulerConfig(model=str(tiny_llama)))


def answer_with(served, tokens, stops=()):
    request = Request("id", 0, array("i", [5]), [], Params(9999), "prompt", True)
    answer = FedAnswer(TextRequest(request, text=TextOptions(stops)), served)
    answer.feed(tokens)
    return answer


def test_a_reader_that_lags_gets_the_tokens_since_its_last_message(served):
    text = "one 日本語 two"
    first, *middle, last = served.tokenizer.encode(text, add_special_tokens=False)

    async def read():
        answer = answer_with(served, [first])
        stream = answer.messages(eager=True)
        messages = [await anext(stream)]
        for token in middle:
            answer.feed([token])
        answer.feed([last], FinishReason.LENGTH)
        return [message.choices[0] for message in messages + [each async for each in stream]]

    pieces = asyncio.run(read())
    assert [list(piece.token_ids) for piece in pieces] == [[first], [*middle, last]]
    assert "".join(piece.text for piece in pieces) == f" {text}"  # the tokenizer adds a space


def test_a_stop_string_within_a_run_of_tokens_drops_the_rest_though_nobody_reads(served):
    tokens = served.tokenizer.encode("one two three", add_special_tokens=False)
    kept = served.tokenizer.encode("one two", add_special_tokens=False)
    answer = answer_with(served, tokens[:1], stops=("two",))
    answer.feed(tokens[1:])
    answer.feed([5], FinishReason.LENGTH)
    assert answer.sent == [StopChoice("id", 0)] and answer.new_lengths == [len(kept)]
    (choice,) = asyncio.run(anext(answer.messages(eager=True))).choices
    assert (choice.text, choice.token_ids, choice.matched_stop) == (" one ", kept, "two")


def test_a_resumed_answer_streams_on_after_a_token_that_it_had_to_repeat(served):
    params = Params(9, stop_ids=frozenset([2, 7]), grammar=Mock(end_id=2))
    request = TextRequest(
        Request("id", 0, array("i", [5]), [], params, "prompt", True),
        delivered=Delivered(Mock(arrived=0, fingerprint="f", weights="w"), [array("i", [6, 7])]),
    )

    async def read():
        answer = type("Resumed", (FedAnswer, ResumedAnswer), {})(request, served)
        (history,) = (await answer.for_scheduler()).histories
        reading = asyncio.ensure_future(anext(answer.messages(eager=True)))
        for token in (7, 8):
            await asyncio.sleep(0)
            answer.feed([token])
        return list(history.tokens), (await asyncio.wait_for(reading, 5)).choices[0].token_ids

    assert asyncio.run(read()) == ([6], [8])


def test_tokens_that_nobody_has_taken_are_read_before_an_error_and_count_as_usage(served):
    async def read():
        answer = answer_with(served, [5])
        answer.feed([6, 7])
        answer.fail(RequestError(Reason.SHUTTING_DOWN, "stopping"))
        answer.feed([8])
        stream = answer.messages(eager=True)
        assert (await anext(stream)).choices[0].token_ids == [5, 6, 7]
        with pytest.raises(RequestError):
            await anext(stream)
        answer.close()
        assert answer.usage.completion_tokens == 3

    asyncio.run(read())


@pytest.mark.parametrize(("count", "streams_for_each_call"), [(100, 8), (700, 4)])
def test_the_pacer_keeps_turns_short_and_shares_the_time(count, streams_for_each_call):
    cheap, costly = Work.NEW_TOKENS, Work.START_OR_END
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


def test_cheap_tasks_share_a_turn_and_costly_ones_do_not_and_a_lone_task_never_waits():
    turns, turn, clock = [], 0, 0

    async def work(pacer, seconds):
        nonlocal clock
        await pacer.wait(Work.NEW_TOKENS)
        clock += seconds
        turns.append(turn)

    async def run():
        nonlocal turn
        pacer = Pacer(clock=lambda: clock)
        costs = [0.0001] * 100 + [0.01] * 40
        tasks = asyncio.gather(*(work(pacer, seconds) for seconds in costs))
        while not tasks.done():
            await asyncio.sleep(0)
            turn += 1

    asyncio.run(run())
    sizes = [len(list(run)) for _, run in groupby(turns)]
    assert turns[0] == 0 and max(sizes) in (4, 5) and sizes[-20:] == [1] * 20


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
    large.feed([5])
    large.catch_up()
    assert unread_limit.over_limit([small, large], config) == [large]

    large.discard_unread(unread_limit.error(config))
    assert large.num_unread_bytes == 0
    with pytest.raises(RequestError) as caught:
        asyncio.run(anext(large.messages(eager=True)))
    assert caught.value.reason is Reason.SLOW_READER
