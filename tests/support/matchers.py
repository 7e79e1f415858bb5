"""A schema's grammar, in this process, over a tokenizer that has a token for each byte."""

import json
import random
from functools import cache

import numpy as np

from octavo_scheduler.grammar.masks import MaskMaker
from octavo_scheduler.grammar.messages import SCHEMA, TokenizerSpec
from tests.support.checkpoints import EOS, VOCAB_SIZE, sentencepiece_tokenizer

FIRST_BYTE = sentencepiece_tokenizer().token_to_id("<0x00>")
# A random answer leans to what ends a value, and to escapes.
_WEIGHTS = np.array([1.0] * 128 + [0.05] * 128)
_WEIGHTS[list(b'"}]')] = 20
_WEIGHTS[list(b",\\u.")] = 10
_WEIGHTS[list(b" \t\r\n")] = 0.1


class Refused(Exception):
    pass


@cache
def mask_maker():
    spec = TokenizerSpec(sentencepiece_tokenizer().to_str(), VOCAB_SIZE, frozenset(), EOS)
    return MaskMaker(spec)


def tokens_of(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


def schema_part(schema, lenient=False, one_line=False):
    return {SCHEMA: {"schema": schema, "is_lenient": lenient, "is_one_line": one_line}}


def compiled(part):
    matcher = mask_maker().compile(json.dumps({"grammars": [part]}))
    if isinstance(matcher, str) or matcher.is_error():
        raise Refused(matcher if isinstance(matcher, str) else matcher.get_error())
    return matcher


class Constraint:
    def __init__(self, schema, **options):
        self._start = compiled(schema_part(schema, **options))

    def accepts(self, text):
        matcher, tokens = self._start.deep_copy(), tokens_of(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def allows(self, value):
        return self.accepts(json.dumps(value))

    def answers(self, count, start="", max_bytes=400):
        """Random answers that end normally. No answer may come to a dead end."""
        found = (self._answer(random.Random(seed), start, max_bytes) for seed in range(count))
        return [text for text in found if text is not None]

    def _answer(self, rng, start, max_bytes):
        matcher, text = self._start.deep_copy(), bytearray(start.encode())
        assert matcher.consume_tokens(tokens_of(start))
        while len(text) < max_bytes:
            if forced := matcher.compute_ff_bytes():
                chosen = forced
            else:
                bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
                weights = np.cumsum((bias[FIRST_BYTE:][:256] > 0) * _WEIGHTS)
                if matcher.is_accepting() and (not weights[-1] or rng.random() < 0.3):
                    return text.decode()
                assert weights[-1], (text, matcher.get_error())
                chosen = [int(np.searchsorted(weights, rng.random() * weights[-1], "right"))]
            text.extend(chosen)
            assert matcher.consume_tokens([FIRST_BYTE + byte for byte in chosen])
        return None
