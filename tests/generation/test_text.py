"""A real scheduler, and a worker that says what the test tells it to."""

import math

from octavo_common.protos import generation_pb2 as pb
from tests.support import checkpoints
from tests.support.servers import joined, random_prompt


def tokens_of(text):
    return checkpoints.sentencepiece_tokenizer().encode(text, add_special_tokens=False).ids


def stream_of(bare, worker, tokens, **settings):
    """One message for each token."""
    stream, messages = bare.stream("one", **{"max_tokens": len(tokens)} | settings), []
    for token in tokens:
        worker.answer(token)
        messages.append(next(stream))
    assert next(stream, None) is None
    return messages


def test_the_first_tokens_space_is_kept(bare, worker):
    assert joined(stream_of(bare, worker, tokens_of("green"))).text == " green"


def test_no_part_of_a_stop_string_is_sent(bare, worker):
    tokens = tokens_of("one two three four")
    tokens[0] = checkpoints.sentencepiece_tokenizer().token_to_id("one")
    messages = stream_of(bare, worker, tokens, stop=["three four"], max_tokens=50)
    assert [message.choices[0].text for message in messages] == ["one", " two", " ", ""]
    choice = joined(messages)
    assert (choice.finish_reason, choice.matched_stop) == (pb.FINISH_REASON_STOP, "three four")
    assert choice.token_ids == tokens
    assert bare.is_idle()


def test_held_text_is_sent_when_the_answer_ends(bare, worker):
    choice = joined(stream_of(bare, worker, tokens_of("two three"), stop=["three four"]))
    assert (choice.text, choice.finish_reason) == (" two three", pb.FINISH_REASON_LENGTH)


def test_stop_strings_wait_for_min_tokens(bare, worker):
    tokens = tokens_of("two one two")
    choice = joined(stream_of(bare, worker, tokens, stop=["two"], min_tokens=2, max_tokens=9))
    assert choice.text == " two one "


def test_logprob_bytes_join_to_the_text(bare, worker):
    messages = stream_of(bare, worker, tokens_of("你🙂"), logprobs=True)
    assert [m.choices[0].text for m in messages] == [" ", "", "", "你", "", "", "", "🙂"]
    assert b"".join(entry.bytes for entry in joined(messages).logprobs) == " 你🙂".encode()


def test_any_ids_stream_as_the_unary_text(tiny):
    settings = {"temperature": 100, "seed": 3, "max_tokens": 900, "logprobs": True}
    choice = tiny.choice(random_prompt(3), **settings)
    assert len(set(choice.token_ids)) > 250
    assert joined(tiny.stream(random_prompt(3), **settings)) == choice
    assert all(math.isfinite(entry.logprob) for entry in choice.logprobs)
