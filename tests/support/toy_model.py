"""A model and a grammar made of hashes, and the answers that they must give."""

import hashlib
import random
import struct
from itertools import dropwhile, pairwise
from typing import NamedTuple

from octavo_common import wire
from octavo_scheduler.grammar.messages import Continuation
from octavo_scheduler.params import Grammar
from octavo_scheduler.token_rules import Marker, ReasoningBudget, TokenRules

VOCAB_SIZE = 11
GRAMMAR = Grammar("", "", end_id=9)


def draw_at(seed, choice, position):
    """The released definition of the random numbers. Changing it would change seeded answers."""
    digest = hashlib.blake2b(struct.pack("<3q", seed, choice, position // 16)).digest()
    return (struct.unpack("<16I", digest)[position % 16] >> 8) / 2**24


def overflows(context):
    """Whether the logits are not finite. Only prompts that start with 0 are at risk."""
    return context[0] == 0 and tuple(context[-2:]) in ((7, 10), (4, 6))


def logprob(context, token):
    """Depends on every token, so that any wrong read changes the answer. Its sums are exact."""
    return -(hash((*context, token)) % 509 + 1) / 64


def best_tokens(context, count):
    return sorted(range(VOCAB_SIZE), key=lambda token: -logprob(context, token))[:count]


def variant_of(adapter_data, has_switched):
    """What changes a sequence's keys and its logits, beside its tokens."""
    return (*adapter_data, *[-1] * has_switched)


def next_token(context, chance, edits, variant=()):
    """Depends on the edits as well, so that a wrong bias, count or ban changes the answer."""
    if overflows(context):
        return wire.NO_TOKEN
    allowed = [token for token in range(VOCAB_SIZE) if token not in edits.banned]
    return allowed[hash((*context, chance, *edits[1:], *variant)) % len(allowed)]


class Edits(NamedTuple):
    """What is done to one sample's logits."""

    banned: frozenset = frozenset()
    bias: tuple = ()
    penalty: float = 0.0
    prompt: tuple = ()
    output: tuple = ()


def grammar_allows(prompt, output):
    """The tokens that may follow, and whether the answer may end. Half of the tokens are forced.

    After a prompt that ends with 0, a mask stays for five tokens, as within a string.
    """
    state = [len(output) // 5] if prompt[-1] == 0 else output
    rng = random.Random(hash((*prompt, -1, *state)))
    count = rng.choices([0, 1, 2, 5], [1, 12, 6, 6])[0]
    return frozenset(rng.sample(range(GRAMMAR.end_id), count)), not count or rng.random() < 0.15


def continuation(prompt, output):
    forced = []
    while len((state := grammar_allows(prompt, output + forced))[0]) == 1 and not state[1]:
        forced += state[0]
    mask = sum(1 << token for token in state[0]).to_bytes(4, "little")
    return Continuation(tuple(forced), mask, state[1])


def _marker(*steps):
    return Marker(steps, tuple(max(each, key=each.get) for each in steps))


# Reasoning starts with a token below 6, after any 6s and 7s. It ends with 7 and then 8.
_START = _marker(dict.fromkeys(range(6), 1) | {6: 0, 7: 0})
_END = _marker({7: 1}, {8: 2})
_BAD_WORDS = {(1,): [2, 3], (4,): [4], (5, 6): [0], (3, 3): [3]}
RULES = [
    TokenRules(VOCAB_SIZE, banned=0b110, banned_first=0b11000),
    TokenRules(VOCAB_SIZE, banned_after=_BAD_WORDS),
    TokenRules(VOCAB_SIZE, budget=ReasoningBudget(0, None, _END)),
    TokenRules(VOCAB_SIZE, budget=ReasoningBudget(4, None, _END)),
    TokenRules(VOCAB_SIZE, budget=ReasoningBudget(2, _START, _END)),
    TokenRules(VOCAB_SIZE, 0b11000, 0b10, 0, _BAD_WORDS, ReasoningBudget(3, _START, _END)),
]


def _forced_by(budget, output):
    """The token that a spent budget asks for next, as a set."""
    reasoning = output
    if budget.start:
        first, *reasoning = list(dropwhile((6, 7).__contains__, output)) or [VOCAB_SIZE]
        if first >= 6:
            return set()
    if len(reasoning) < budget.max_tokens or (7, 8) in pairwise(reasoning):
        return set()
    return {8} if reasoning[-1:] == [7] else {7}


def _ruled_out(rules, output, possible):
    """The tokens that the rules forbid next. A rule gives way if it leaves none of `possible`."""
    every = frozenset(range(VOCAB_SIZE))
    allowed, banned = (
        {token for token in every if bits >> token & 1}
        for bits in (rules.allowed, rules.banned | (0 if output else rules.banned_first))
    )
    for beginning, endings in rules.banned_after.items():
        if tuple(output[-len(beginning) :]) == beginning:
            banned |= set(endings)
    forced = _forced_by(rules.budget, output) if rules.budget else set()
    return every - next(
        each for each in (forced, allowed - banned, allowed, every) if each & possible
    )


def expected_sample(prompt, params, choice):
    """Ends with NO_TOKEN if the choice fails."""
    sampling, output = params.sampling, []
    bias = tuple(sampling.logit_bias.ids + sampling.logit_bias.values)
    while len(output) < max(1, params.max_tokens):
        ends = params.stop_ids if len(output) >= params.min_tokens else frozenset()
        banned = params.stop_ids - ends
        if params.grammar:
            allowed, can_end = grammar_allows(prompt, output)
            ends = {GRAMMAR.end_id} if not allowed else ends if can_end else set()
            banned = frozenset(range(VOCAB_SIZE)) - allowed - ends
        if params.rules:
            banned |= _ruled_out(params.rules, output, set(range(VOCAB_SIZE)) - banned)
        edits = Edits(banned, bias)
        if sampling.has_penalty:
            edits = Edits(*edits[:2], sampling.presence_penalty, tuple(prompt), tuple(output))
        context = (*prompt, *output)
        draw = draw_at(sampling.seed, choice, len(context))
        data = b"".join(params.adapter.pieces) if params.adapter else b""
        variant = variant_of(data, bool(params.positions.offset(len(context))))
        output.append(next_token(context, draw, edits, variant))
        if output[-1] in ends or output[-1] == wire.NO_TOKEN:
            break
    return output


def expected_beams(prompt, params):
    """Beam search with no cache, over the whole vocabulary. None if it fails."""
    beams, ended, width = [(0, [])], [], params.beam.width
    for length in range(1, params.max_tokens + 1):
        if any(overflows(prompt + output) for _, output in beams):
            return None
        options = [
            (total + logprob(prompt + output, token), [*output, token])
            for total, output in beams
            for token in best_tokens(prompt + output, VOCAB_SIZE)
        ]
        options.sort(key=lambda option: -option[0])
        beams = [
            o for o in options if length < params.max_tokens and o[1][-1] not in params.stop_ids
        ]
        ended += [(o[0] / length, o[1]) for o in options[:width] if o not in beams]
        beams, ended = beams[:width], sorted(ended, key=lambda end: -end[0])[:width]
        if not beams or (len(ended) == width and beams[0][0] / length <= ended[-1][0]):
            break
    return [output for _, output in ended[: params.n]]
