"""generation_config.json's settings beside sampling, against transformers' `generate`."""

import shutil
from array import array

import pytest

from octavo_common.errors import FatalError
from tests.support import in_process, oracle
from tests.support.checkpoints import EOS, edit_json
from tests.support.frontend import Frontend
from tests.support.servers import random_prompt, serve

PROMPT = random_prompt(12)


@pytest.fixture
def configured(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")

    def write(**settings):
        edit_json(folder / "generation_config.json", **settings)
        return folder

    return write


def answer(folder, **settings):
    params = Frontend(folder).validate(PROMPT, **settings).core.params
    ((tokens, _),) = in_process.Worker(folder).run([(array("i", PROMPT), params)])
    return tokens


@pytest.mark.parametrize(
    "name", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_new_tokens"]
)
def test_a_setting_gives_transformers_answer(tiny_llama, configured, name):
    plain = oracle.greedy(tiny_llama, PROMPT, 12)
    values = {
        "suppress_tokens": [plain[1], plain[4], 9999],
        "begin_suppress_tokens": plain[:3],
        "bad_words_ids": [plain[2:4], [plain[7]], [EOS]],
        "min_new_tokens": 6,
    }
    ends = [EOS, plain[2]] if name == "min_new_tokens" else [EOS]
    folder = configured(max_new_tokens=12, eos_token_id=ends, **{name: values[name]})
    expected = oracle.greedy(folder, PROMPT, 12, eos_token_id=ends)
    assert answer(folder) == expected and expected not in (plain, plain[:3])


def test_a_request_overrides_the_lengths(configured):
    served = Frontend(configured(max_new_tokens=9, min_new_tokens=4, presence_penalty=1.5))

    def lengths(prompt=PROMPT, **settings):
        params = served.validate(prompt, **settings).core.params
        return params.min_tokens, params.max_tokens

    assert lengths() == (4, 9)
    assert lengths(max_tokens=20, min_tokens=0) == (0, 20)
    assert lengths(max_tokens=2) == (2, 2)
    assert lengths(min_tokens=15) == (15, 15)
    assert lengths([5] * 1018) == (4, 6)
    assert served.validate(PROMPT).core.params.sampling.presence_penalty == 1.5


def test_stop_strings_end_an_answer_as_end_tokens_do(configured):
    with serve(configured(stop_strings="one one", max_new_tokens=5), num_blocks=64) as server:
        one = oracle.tokenizer(configured()).convert_tokens_to_ids("▁one")
        settings = {"logit_bias": {one: 100}, "ignore_eos": False, "max_tokens": None}
        choice = server.choice(PROMPT, stop=["two"], **settings)
        assert (choice.text, choice.matched_stop, len(choice.token_ids)) == (" ", "one one", 2)
        assert server.choice(PROMPT, **settings | {"ignore_eos": True}).text == " one" * 5
        constraint = {"regex": "( one){3}"}
        assert server.choice(PROMPT, constraint=constraint, **settings).text == " one" * 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", 0),
        ("max_new_tokens", "many"),
        ("stop_strings", [""]),
        ("suppress_tokens", [-1]),
        ("suppress_tokens", 5),
        ("bad_words_ids", [[]]),
    ],
)
def test_a_bad_value_is_named_at_start(configured, name, value):
    with pytest.raises(FatalError, match=f"generation_config.json: {name}: cannot have"):
        Frontend(configured(**{name: value}))
