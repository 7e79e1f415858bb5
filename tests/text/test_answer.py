import asyncio
from types import SimpleNamespace

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model
from octavo_scheduler.frontend.output import message_budget
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.outputs import FinishReason, Token
from octavo_scheduler.params import Params
from octavo_scheduler.request import Request


def test_a_paused_stream_merges_tokens_but_delays_neither_its_first_nor_its_last(tiny_llama):
    served = model.load(SchedulerConfig(model=str(tiny_llama)))
    text = "one 日本語 two"
    first, *middle, last = served.tokenizer.encode(text, add_special_tokens=False)

    async def read():
        request = Request("key", "", "prompt", [5], Params(99), True, ())
        answer = Answer(request, served, 0, SimpleNamespace(spend=lambda: 3600))
        stream = answer.stream()
        answer.add(Token("key", 0, first, b"", None))
        messages, rest = [await anext(stream)], asyncio.ensure_future(anext(stream))
        for token in middle:
            answer.add(Token("key", 0, token, b"", None))
            await asyncio.sleep(0)
        answer.add(Token("key", 0, last, b"", FinishReason.LENGTH))
        return [message.choices[0] for message in (*messages, await rest)]

    pieces = asyncio.run(read())
    assert [list(piece.token_ids) for piece in pieces] == [[first], [*middle, last]]
    assert "".join(piece.text for piece in pieces) == f" {text}"  # the tokenizer adds a space


def test_streams_pause_only_while_the_loop_is_busy(monkeypatch):
    clock = SimpleNamespace(now=0.0, used=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.used)
    monkeypatch.setattr(message_budget, "time", fake)
    budget = message_budget.MessageBudget()

    def last_pause(busy):
        for _ in range(10_000):  # a message each millisecond, from a stream that takes its pauses
            pause = budget.spend()
            clock.now += (taken := 0.001 + pause)
            clock.used += busy * taken
        return pause

    assert [last_pause(busy) > 0 for busy in (0.5, 1.0, 0.5)] == [False, True, False]
