"""Token rules and requested logprobs on each back end, and within the sampling graphs."""

import pytest

from tests.support import backends, checkpoints, in_process, oracle
from tests.support.frontend import Frontend

WANTED = [300, 4, 77]


@pytest.mark.usefixtures("emulated_gpu")
@pytest.mark.parametrize("name", [backends.CPU[0], "reference", "triton"])
def test_a_budget_a_bad_word_and_requested_logprobs(chat_model, name):
    folder = chat_model("qwen")
    ids = oracle.tokenizer_json(folder).get_vocab()
    request = Frontend(folder).validate(
        "<think>",
        max_tokens=5,
        thinking_token_budget=3,
        bad_words=["xx"],
        logit_bias={ids["x"]: 100, ids["z"]: 50},
        logprobs=True,
        logprob_token_ids=WANTED,
    )
    prompt = list(request.core.prompt)
    worker = in_process.Worker(folder, **backends.options(name))
    ((tokens, _),) = worker.run([(prompt, request.core.params)])
    assert tokens == [ids[each] for each in ("x", "z", "x", "</think>", "x")]
    for pairs, expected in zip(
        worker.logprobs, oracle.logprobs(folder, prompt, tokens), strict=True
    ):
        assert dict(pairs[1:]) == pytest.approx({t: expected[t].item() for t in WANTED}, abs=1e-4)
    if name == "triton":
        assert worker.rank.runner.sampling_graphs.replayed.total() >= len(tokens)


def test_requested_logprobs_where_the_likeliest_row_of_the_head_has_no_token(tmp_path):
    folder = checkpoints.write_llama(tmp_path, vocab_size=3000)
    request = Frontend(folder).validate([5, 6], max_tokens=4, logprobs=True, logprob_token_ids=[7])
    worker = in_process.Worker(folder)
    ((tokens, _),) = worker.run([([5, 6], request.core.params)])
    expected = oracle.logprobs(folder, [5, 6], tokens)
    assert expected.argmax(dim=1).max() >= checkpoints.VOCAB_SIZE
    found = [dict(pairs)[7] for pairs in worker.logprobs]
    assert found == pytest.approx(expected[:, 7].tolist(), abs=1e-4)
