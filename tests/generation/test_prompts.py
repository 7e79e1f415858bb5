"""The prefix cache, prompt logprobs and the queue, as a caller sees them."""

import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from octavo_common.protos import generation_pb2 as pb
from tests.support import oracle, puppet
from tests.support.checkpoints import MAX_LEN
from tests.support.servers import fails, random_prompt, scheduler, wait_until


def test_usage_reports_hits_and_a_next_turn_reuses_the_last(tiny):
    prompt = random_prompt(40, seed="turns")
    first = tiny.generate(prompt, max_tokens=30)
    follow_up = [*prompt, *first.choices[0].token_ids, 5]
    assert first.usage.cached_tokens == 0
    assert tiny.generate(follow_up).usage.cached_tokens == 64
    assert tiny.generate(follow_up, cache_salt="other").usage.cached_tokens == 0
    assert tiny.is_idle()


@pytest.mark.parametrize("length", [1, 50, MAX_LEN])
def test_scoring_alone_even_of_a_cached_prompt_as_long_as_the_context(tiny, tiny_llama, length):
    prompt = random_prompt(length, seed=length)
    tiny.generate(prompt[:900])
    settings = {"max_tokens": 0, "prompt_logprobs": True, "top_logprobs": 2}
    reply = tiny.generate(prompt, **settings)
    assert list(reply.choices) == [pb.Choice(finish_reason=pb.FINISH_REASON_LENGTH)]
    assert reply.usage.completion_tokens == 0
    assert [entry.token_id for entry in reply.prompt_logprobs] == prompt
    assert not reply.prompt_logprobs[0].HasField("logprob")
    expected = oracle.logprobs(tiny_llama, prompt[:1], prompt[1:])
    for entry, row in zip(reply.prompt_logprobs[1:], expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-4)
        assert [top.logprob for top in entry.top] == pytest.approx(
            row.topk(2)[0].tolist(), abs=1e-4
        )
    streamed = [e for message in tiny.stream(prompt, **settings) for e in message.prompt_logprobs]
    assert streamed == list(reply.prompt_logprobs)


def test_scoring_an_answer_gives_the_bits_of_generating_it(tiny):
    prompt = random_prompt(9)
    choice = tiny.choice(prompt, temperature=1, logprobs=True, max_tokens=100)
    scored = tiny.generate([*prompt, *choice.token_ids], prompt_logprobs=True, n=2)
    assert scored.prompt_logprobs[9:] == list(choice.logprobs)


def test_a_full_queue_sheds_a_batch_job_for_a_chat(tiny_llama):
    with scheduler(tiny_llama, max_queue=1) as server:
        batch = server.start([5], priority=10)
        wait_until(lambda: server.stats().num_waiting)
        chat = server.start([5], max_tokens=1)
        with fails("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
            batch.result()
        retry = error_details_pb2.RetryInfo()
        assert rpc_status.from_call(batch.exception()).details[1].Unpack(retry)
        with fails("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
            server.generate([5])
        with puppet.join(server) as worker:
            worker.answer(7)
            assert chat.result().choices[0].token_ids == [7]
