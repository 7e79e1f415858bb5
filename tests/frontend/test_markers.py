"""The tables that find reasoning's markers in token ids, against a search of the decoded text."""

import random
from itertools import pairwise

import pytest

from octavo_scheduler.core.tasks.reasoning_budget import NEVER, Reasoning
from octavo_scheduler.frontend.text import markers
from octavo_scheduler.token_rules import ReasoningBudget
from tests.support import oracle
from tests.support.chat_models import grpc_chat
from tests.support.checkpoints import SMOLLM
from tests.support.frontend import Frontend

STARTS = ["<think>", "\n <think>", "<think>\n", "<thin", "x<think>", "<<think>"]
PARTS = [
    "<",
    "</",
    "</think",
    "</think>",
    ".</think>\n\n",
    "><",
    "think",
    ">",
    " a",
    "é",
    "<think>",
]


@pytest.fixture(scope="module")
def budget():
    model = Frontend(SMOLLM).model
    tokens = model.tokenizer.vocabulary, model.spec.vocab_size
    return ReasoningBudget(0, *markers.tables("<think>", "</think>", *tokens))


def test_spelled_markers_are_found_and_finished_however_they_are_cut_into_tokens(budget):
    tokenizer, generator = oracle.tokenizer_json(SMOLLM), random.Random(0)
    num_forced = 0
    for _ in range(1000):
        text = generator.choice(STARTS) + "".join(generator.choices(PARTS, k=3))
        cuts = [0, *sorted(generator.choices(range(len(text)), k=generator.randrange(4))), None]
        ids = [t for a, b in pairwise(cuts) for t in tokenizer.encode(text[a:b]).ids]
        reasoning = Reasoning(budget, prompt_len=0)
        for length, token in enumerate(ids, 1):
            reasoning.add(token, length)
        is_open = text.lstrip().startswith("<think>") and "</think>" not in text
        assert (reasoning.forced_token(len(ids)) is not None) == is_open, text
        while (token := reasoning.forced_token(len(ids))) is not None:
            ids.append(token)
            reasoning.add(token, len(ids))
        if is_open:
            num_forced += 1
            whole = tokenizer.decode(ids)
            assert whole.endswith("</think>") and whole.count("</think>") == 1
            assert reasoning.deadline == NEVER
    assert num_forced > 100


@pytest.mark.parametrize(
    ("family", "said", "forced"),
    [
        ("gemma", "<|channel>thought\nHm", "<channel|>"),
        ("gemma", "Hm <|channel>thought", ""),
        ("harmony", "<|channel|>analysis<|message|>Hm", "<|end|>"),
        ("harmony", "<|channel|>final<|message|>Hm", ""),
    ],
)
def test_a_marker_may_be_tokens_and_words(frontend, family, said, forced):
    served = frontend(family)
    request = served.validate(chat=grpc_chat(tools=[]), thinking_token_budget=1)
    reasoning = Reasoning(request.core.params.rules.budget, prompt_len=0)
    tokenizer = served.model.tokenizer
    for length, token in enumerate(tokenizer.encode(said, add_special_tokens=False), 1):
        reasoning.add(token, length)
    assert reasoning.forced_token(length) == tokenizer.vocabulary.added_ids.get(forced)


def test_a_budget_allows_harmony_no_second_message_of_reasoning(frontend):
    served = frontend("harmony")
    rules = served.validate(chat=grpc_chat(tools=[]), thinking_token_budget=1).core.params.rules
    ((begun, last),) = rules.banned_after.items()
    text = served.model.tokenizer.vocabulary.text_of([*begun, *last])
    assert text == "<|end|><|start|>assistant<|channel|>analysis"
