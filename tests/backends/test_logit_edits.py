from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from octavo_common.wire import Sample
from octavo_kernels.interface.sampling import LogitEdits, TokenMasks, samples_tensor
from octavo_kernels.reference import logit_edits
from tests.support import backends

# repetition, presence, frequency
PENALTIES = [(1.3, 0.7, 0.1), (1, 0, 0), (1e-38, -2, -0.3), (3e38, 2, 1.7), (0.9, -0.0, -1.1)]
EXTREMES = [0.0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-42, -1e-42]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_case(vocab_size, spare_columns=3):
    """Eight rows of logits, of which five are edited. Row 0 of each table is zeros."""
    rng = np.random.default_rng(vocab_size)

    def mixed(shape, common, rare):
        return np.where(rng.random(shape) < 0.6, common, rare)

    shape = (8, vocab_size + spare_columns)
    logits = mixed(shape, rng.normal(0, 5, shape), rng.choice(EXTREMES, shape))
    shape = (4, vocab_size)
    counts = mixed(shape, rng.choice([0, 0, 1, 2, 3], shape), rng.integers(0, 5000, shape))
    shape = (3, vocab_size)
    biases = mixed(shape, rng.choice([0.0, -0.0], shape), rng.uniform(-100, 100, shape))
    counts[0] = 0
    biases[0] = 0
    edits = LogitEdits(
        ints([6, 0, 3, 7, 2]),
        ints([3, 0, 1, 2, 3]),
        ints([1, 2, 0, 1, 0]),
        *torch.tensor(PENALTIES).T.contiguous(),
        ints([-1, vocab_size - 1, vocab_size // 2, vocab_size - 1, -1]),  # a draft of three
        torch.from_numpy(counts).int(),
        torch.from_numpy(biases).float(),
    )
    return torch.from_numpy(logits).float(), edits


@np.errstate(all="ignore")
def scalar_oracle(logits, edits):
    """One token at a time, on numpy's float32 scalars, which round after every operation."""
    result = logits.numpy().copy()
    limit = np.float32(1e30)
    draft = []
    for i, row in enumerate(edits.rows.tolist()):
        drafted = int(edits.drafted_tokens[i])
        draft = [*draft, drafted] if drafted >= 0 else []
        repetition = edits.repetition_penalty.numpy()[i]
        presence = edits.presence_penalty.numpy()[i]
        frequency = edits.frequency_penalty.numpy()[i]
        biases = edits.biases[edits.bias_rows[i]].numpy()
        for token, packed in enumerate(edits.token_counts[edits.count_rows[i]].tolist()):
            packed += 2 * draft.count(token)
            if not packed and biases[token] == 0:
                continue
            x = result[row, token]
            if packed:
                x = x / repetition if x > 0 else x * repetition
            if abs(x) > limit:
                x = np.copysign(limit, x)
            count = np.float32(packed // 2)
            penalty = count * frequency + np.float32(count > 0) * presence
            result[row, token] = x + (biases[token] - penalty)
    return torch.from_numpy(result)


def edited(name, logits, edits):
    backend = backends.make(name, threads=3)
    logits = logits.to(backend.device, copy=True)
    fields = {field: tensor.to(backend.device) for field, tensor in vars(edits).items()}
    backend.edit_logits(logits, LogitEdits(**fields))
    return logits.cpu()


def bits(logits):
    """With one pattern for all NaNs, because a GPU's arithmetic does not keep their payloads."""
    return torch.where(logits.isnan(), torch.nan, logits).view(torch.int32)


@pytest.mark.parametrize("name", backends.ALL)
@pytest.mark.parametrize(("vocab_size", "spare_columns"), [(1, 0), (15, 3), (64, 0), (1003, 21)])
def test_equals_a_scalar_oracle_bit_for_bit(name, vocab_size, spare_columns):
    logits, edits = random_case(vocab_size, spare_columns)
    assert torch.equal(bits(edited(name, logits, edits)), bits(scalar_oracle(logits, edits)))


@pytest.mark.parametrize("chunk_logits", [1, 200])
def test_the_torch_version_in_several_chunks(monkeypatch, chunk_logits):
    monkeypatch.setattr(logit_edits, "_CHUNK_LOGITS", chunk_logits)
    logits, edits = random_case(100)
    assert torch.equal(bits(edited("reference", logits, edits)), bits(scalar_oracle(logits, edits)))


def test_the_torch_version_reads_no_data_on_the_host():
    """Meta tensors have no data, so a read, or a shape that depends on data, would raise."""
    logits, edits = random_case(100)
    logits = logits.to("meta")
    logit_edits.apply(logits, LogitEdits(*(tensor.to("meta") for tensor in vars(edits).values())))
    assert logits._version == 1  # it was written in place


@pytest.mark.parametrize("name", backends.ALL)
def test_no_edits_change_nothing(name):
    logits, edits = random_case(20)
    none = LogitEdits(*(tensor[:0] for tensor in vars(edits).values()))
    assert torch.equal(bits(edited(name, logits, none)), bits(logits))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": ints([6, 0, 3, 8, 2])}, "outside the logits"),
        ({"rows": ints([6, 0, 3, -1, 2])}, "outside the logits"),
        ({"rows": ints([6, 0, 3, 6, 2])}, "edited twice"),
        ({"count_rows": ints([0, 0, 0, 0, 4])}, "outside the token counts"),
        ({"bias_rows": ints([0, 0, 0, 0, 3])}, "outside the biases"),
        ({"presence_penalty": torch.zeros(4)}, "each edit needs"),
        ({"biases": torch.zeros(3, 19)}, "wrong shape"),
        ({"token_counts": torch.zeros(4, 24).int()}, "too few logits"),
    ],
)
def test_the_cpu_back_end_refuses_bad_edits(change, message):
    logits, edits = random_case(20)
    with pytest.raises(ValueError, match=message):
        edited("portable", logits, replace(edits, **change))


def token_masks(allowed, rows, mask_rows, device="cpu"):
    padded = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)])
    words = torch.from_numpy(np.packbits(padded, axis=1, bitorder="little").view(np.int32))
    return TokenMasks(*(each.to(device) for each in (ints(rows), ints(mask_rows), words)))


@pytest.mark.parametrize("name", backends.ALL)
@pytest.mark.parametrize(("vocab_size", "spare_columns"), [(1, 0), (15, 3), (64, 0), (1003, 60)])
def test_a_mask_forbids_its_zeros_and_keeps_all_other_bits(name, vocab_size, spare_columns):
    logits, _ = random_case(vocab_size, spare_columns)
    allowed = np.random.default_rng(0).random((2, vocab_size)) < 0.5
    backend = backends.make(name, threads=3)
    masked = logits.to(backend.device, copy=True)
    backend.mask_logits(masked, token_masks(allowed, [6, 0, 3], [1, 0, 1], backend.device))
    for row, mask in ((6, 1), (0, 0), (3, 1)):
        logits[row, :vocab_size][~allowed[mask]] = -torch.inf
    assert torch.equal(bits(masked.cpu()[:, :vocab_size]), bits(logits[:, :vocab_size]))


@pytest.mark.parametrize("name", backends.ALL)
@pytest.mark.parametrize("tokens", [[0], [1002], [5, 640]])
def test_every_filter_and_draw_stays_within_a_narrow_mask(name, tokens):
    settings = list(product([0, 1e-4, 1e30], [0, 40], [0.01, 1], [0, 0.9], [0, 1 - 2**-24]))
    backend = backends.make(name)
    logits = torch.randn(len(settings), 1003, generator=torch.manual_seed(0)).to(backend.device)
    allowed = np.isin(np.arange(1003), tokens)[None]
    rows = list(range(len(settings)))
    backend.mask_logits(logits, token_masks(allowed, rows, [0] * len(rows), backend.device))
    names = "temperature", "top_k", "top_p", "min_p", "draw"
    records = [Sample(**dict(zip(names, each, strict=True))) for each in settings]
    chosen = backend.sample(logits, 1003, samples_tensor(records, backend.device))
    assert set(chosen.tolist()) == set(tokens)
