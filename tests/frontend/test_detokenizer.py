from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo_scheduler.frontend.text.detokenizer import Detokenizer
from octavo_scheduler.frontend.text.stop_strings import StopMatcher, StopStrings
from octavo_scheduler.frontend.text.vocabulary import Vocabulary
from tests.support import checkpoints, oracle


def detokenize(pieces, stops=()):
    detokenizer = Detokenizer(pieces.__getitem__, {})
    matcher, texts = StopMatcher(StopStrings(stops)), []
    for index in range(len(pieces)):
        last = index == len(pieces) - 1
        texts.append(matcher.add(detokenizer.add([index], last=last), last=last))
        if matcher.matched:
            break
    return texts, matcher.matched


@pytest.mark.parametrize("source", [checkpoints.SMOLLM, checkpoints.GPT2])
@given(ids=st.lists(st.integers(0, 400) | st.integers(0, 49151), min_size=1, max_size=30))
def test_any_ids_give_the_text_of_transformers(source, ids):
    tokenizer = oracle.tokenizer(source)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer)
    texts, _ = detokenize([vocabulary.bytes_of(token) for token in ids])
    assert "".join(texts) == tokenizer.decode(ids, skip_special_tokens=True)


@given(text=st.text(st.sampled_from([*"ab 你好🙂é\n", "\t"]), min_size=1))
def test_sentencepiece_text_comes_back_with_its_leading_space(text):
    tokenizer = checkpoints.sentencepiece_tokenizer()
    vocabulary = Vocabulary(tokenizer)
    texts, _ = detokenize([vocabulary.bytes_of(t) for t in tokenizer.encode(f"green {text}").ids])
    assert "".join(texts) == f" green {text}"


words = st.text("ab🙂", min_size=1, max_size=4)


@given(pieces=st.lists(words, min_size=1, max_size=8), stops=st.lists(words, max_size=3))
def test_text_ends_before_the_first_stop_string_and_holds_back_no_more_than_it_must(pieces, stops):
    texts, matched = detokenize([piece.encode() for piece in pieces], stops)
    for count in range(1, len(pieces) + 1):
        seen, sent = "".join(pieces[:count]), "".join(texts[:count])
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert (sent, len(texts)) == (seen[: min(starts)], count)
            assert seen[len(sent) :].startswith(matched)
            return
        doubtful = [i for i in range(len(seen)) if any(s.startswith(seen[i:]) for s in stops)]
        assert sent == (seen if count == len(pieces) else seen[: min(doubtful, default=None)])
    assert matched is None


def test_a_stop_string_from_before_min_tokens_does_not_count_later():
    matcher = StopMatcher(StopStrings(["ab", "abcd"]))
    assert matcher.add("ab", may_stop=False) + matcher.add("x") == "abx"
    assert matcher.matched is None


def test_the_work_for_stop_strings_is_linear_in_the_text():
    stops = StopStrings([*(f"-x{index:1022}" for index in range(63)), "-" * 1023 + "y"])
    with mock.patch.object(stops, "_could_grow", wraps=stops._could_grow) as looks:
        matcher = StopMatcher(stops)
        text = "".join(matcher.add("-" * 64) for _ in range(100)) + matcher.add("y")
    assert (len(text), matcher.matched) == (6400 - 1023, "-" * 1023 + "y")
    assert looks.call_count <= 2 * 6401 + 1024
