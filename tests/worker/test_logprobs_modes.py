"""Each `--logprobs-mode`, against transformers' logits processors."""

import json
from array import array
from functools import cache

import pytest
import torch
import transformers

from octavo_common.wire import Sample
from octavo_kernels.interface.sampling import samples_tensor
from octavo_kernels.reference.sampling import MIN_VALUE, filtered
from octavo_scheduler.errors import RequestError
from tests.support import backends, in_process, oracle
from tests.support.checkpoints import EOS
from tests.support.frontend import Frontend
from tests.support.servers import random_prompt, request, serve

MODES = ["raw_logits", "processed_logprobs", "processed_logits"]
PROMPT = [5, 6, 7] * 4
FEW = dict.fromkeys((5, 6, 7), 9.0)  # tokens, so that drafts are accepted
SAMPLINGS = [
    {"temperature": 0, "repetition_penalty": 1.5, "top_k": 2},
    {"temperature": 0.6},
    {"temperature": 0.8, "top_k": 3, "logit_bias": FEW},
    {"temperature": 1.3, "top_k": 50, "top_p": 0.6, "min_p": 0.3, "repetition_penalty": 1.2},
    {"temperature": 0.5, "top_p": 0.2, "logprob_token_ids": [5, 299, 40]},
    {"temperature": 2, "top_k": 1},
    {"temperature": 2, "top_p": 0},
    {"temperature": 1, "allowed_token_ids": [EOS, 8, 9], "min_tokens": 20, "ignore_eos": False},
]


def expected_rows(folder, mode, prompt, tokens, settings):
    rows = oracle.logits(folder, prompt, tokens)
    steps = []
    if mode.startswith("processed"):
        steps = [
            transformers.RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0))
        ]
        if bias := settings.get("logit_bias"):
            steps += [transformers.SequenceBiasLogitsProcessor({(t,): bias[t] for t in bias})]
        if allowed := settings.get("allowed_token_ids"):
            others = set(range(rows.shape[1])) - set(allowed) | {EOS}
            steps += [transformers.SuppressTokensLogitsProcessor(list(others))]
        if settings["temperature"]:
            steps += [
                transformers.TemperatureLogitsWarper(float(settings["temperature"])),
                transformers.TopKLogitsWarper(settings.get("top_k", rows.shape[1])),
                transformers.TopPLogitsWarper(settings.get("top_p", 1)),
                transformers.MinPLogitsWarper(settings.get("min_p", 0)),
            ]
    process = transformers.LogitsProcessorList(steps)
    histories = [torch.tensor([prompt + tokens[:index]]) for index in range(len(tokens))]
    rows = torch.cat([process(ids, row[None]) for ids, row in zip(histories, rows, strict=True)])
    return (rows if mode.endswith("logits") else rows.log_softmax(dim=1)).clamp(min=MIN_VALUE)


@cache
def frontend(folder, mode):
    return Frontend(folder, logprobs_mode=mode)


def core_request(folder, mode, settings, count):
    settings = {"ignore_eos": True, "seed": 1, "logprobs": True, "top_logprobs": 5} | settings
    params = frontend(folder, mode).validate(PROMPT, max_tokens=count, **settings).core.params
    return array("i", PROMPT), params


def assert_follows_transformers(worker, folder, mode, settings, count):
    ((tokens, _),) = worker.run([core_request(folder, mode, settings, count)])
    rows = expected_rows(folder, mode, PROMPT, tokens, settings)
    assert len(tokens) == count
    for row, pairs in zip(rows, worker.logprobs, strict=True):
        ids, values = map(list, zip(*pairs, strict=True))
        assert values == pytest.approx(row[ids].tolist(), rel=1e-6, abs=2e-4)
        assert values[0] > -100 and len(set(ids[1:])) == len(ids[1:])
        if requested := settings.get("logprob_token_ids"):
            assert ids[1:] == requested
        else:
            assert values[1:] == pytest.approx(row.topk(5).values.tolist(), rel=1e-6, abs=2e-4)


@pytest.mark.parametrize("name", [backends.CPU[0], "reference"])
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_gives_transformers_values(tiny_llama, name, mode):
    worker = in_process.Worker(tiny_llama, **backends.options(name))
    for settings in SAMPLINGS:
        settings = settings | {"min_tokens": 5} if "min_tokens" in settings else settings
        assert_follows_transformers(worker, tiny_llama, mode, settings, 5)


@pytest.mark.slow
@pytest.mark.usefixtures("emulated_gpu")
def test_triton_gives_them_too_beside_its_graphs(tiny_llama):
    worker = in_process.Worker(tiny_llama, **backends.options("triton"))
    for mode, index in [(MODES[0], 3), (MODES[1], 3), (MODES[1], 4), (MODES[1], 6), (MODES[2], 2)]:
        assert_follows_transformers(worker, tiny_llama, mode, SAMPLINGS[index], 2)
    assert worker.rank.runner.forward_graphs.replayed


@pytest.mark.parametrize("mode", MODES)
def test_the_same_bits_alone_in_a_batch_with_drafts_and_after_preemption(tiny_llama, mode):
    requests = [core_request(tiny_llama, mode, settings, 20) for settings in SAMPLINGS]
    alone, answers, entries = in_process.Worker(tiny_llama), [], []
    for each in requests:
        answers += alone.run([each])
        entries += alone.logprobs
    drafts = {"draft_model": str(tiny_llama), "num_speculative_tokens": 3}
    busy = in_process.Worker(tiny_llama, scheduler=drafts, num_blocks=12)
    assert busy.run(requests) == answers and sorted(busy.logprobs) == sorted(entries)
    assert busy.counts["preemptions"] and busy.counts["accepted_tokens"]


def test_the_filters_keep_ties_and_always_the_sampled_token():
    logits = torch.tensor([[3.0, 1, 2, 2, 0]] * 3)
    records = [
        Sample(temperature=1, **each) for each in ({"top_k": 2}, {"top_p": 0.6}, {"top_k": 1})
    ]
    kept = filtered(logits, torch.tensor([0, 0, 1]), samples_tensor(records, "cpu")) > MIN_VALUE
    assert kept.int().tolist() == [[1, 0, 1, 1, 0], [1, 0, 1, 1, 0], [1, 1, 1, 1, 0]]


def test_a_mode_has_its_own_fingerprint(tiny_llama):
    options = [{"logprobs_mode": mode, "speculation": "off"} for mode in ("raw_logprobs", MODES[0])]
    first, second = (in_process.Worker(tiny_llama, scheduler=each).ready for each in options)
    assert first.fingerprint != second.fingerprint


def test_a_beam_search_has_no_logits_to_give(tiny_llama):
    with pytest.raises(RequestError, match="with beam, under --logprobs-mode raw_logits"):
        core_request(
            tiny_llama, "raw_logits", {"beam": {"width": 2}, "temperature": None, "seed": None}, 4
        )


@pytest.fixture(scope="module", params=["raw_logits", "processed_logprobs"])
def served(request, tiny_llama):
    options = {"logprobs_mode": request.param, "kv_cache_dtype": "float32", "num_blocks": 256}
    with serve(tiny_llama, **options) as server:
        yield server, request.param


def test_prompts_beams_and_forced_tokens_in_one_batch(served, tiny_llama):
    server, mode = served
    prompt = random_prompt(9)
    wanted = {"logprobs": True, "top_logprobs": 2}
    forcing = {"constraint": {"regex": "[12]<<<<<[34]"}, "ignore_eos": False, "max_tokens": 12}
    requests = [
        request(prompt, prompt_logprobs=True, temperature=0.5, top_k=2, seed=1, n=2, **wanted),
        request(prompt, temperature=None, ignore_eos=False, beam={"width": 3}, n=3),
        request(prompt, **forcing, **wanted),
        request(prompt, **forcing, logprobs=True, logprob_token_ids=[299]),
    ]
    scored, beams, *constrained = replies = server.together(requests)
    assert [server.together([each])[0].choices for each in requests] == [r.choices for r in replies]

    rows = expected_rows(tiny_llama, mode.replace("processed", "raw"), prompt[:1], prompt[1:], {})
    expected = rows[range(len(rows)), prompt[1:]].tolist()
    assert [e.logprob for e in scored.prompt_logprobs[1:]] == pytest.approx(expected, abs=2e-4)

    expected, _ = oracle.beams(tiny_llama, prompt, 3, 8, [EOS])
    assert [list(choice.token_ids) for choice in beams.choices] == expected

    for reply in constrained:
        (choice,) = reply.choices
        rows = oracle.logits(tiny_llama, prompt, choice.token_ids)
        assert choice.text[1:6] == "<<<<<"
        for row, entry in zip(rows[1:6], choice.logprobs[1:6], strict=True):
            if mode != "raw_logits":
                row = torch.full_like(row, MIN_VALUE).index_fill(0, torch.tensor(entry.token_id), 0)
            for each in (entry, *entry.top):
                assert each.logprob == pytest.approx(row[each.token_id].item(), rel=1e-6, abs=2e-4)


def test_json_has_only_finite_numbers(served):
    server, mode = served
    body = {"prompt": PROMPT, "max_tokens": 2, "top_k": 1, "logprobs": 3, "ignore_eos": True}
    status, _, text = server.post("/v1/completions", body)
    (choice,) = json.loads(text, parse_constant=pytest.fail)["choices"]
    least = min(choice["logprobs"]["top_logprobs"][0].values())
    assert status == 200 and (least < -1e29) == mode.startswith("processed")
