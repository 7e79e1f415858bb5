import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from octavo_common.wire import Sample
from octavo_kernels.interface.sampling import samples_tensor
from tests.support import backends

every_back_end = pytest.mark.parametrize("name", backends.ALL)
not_interpreted = pytest.mark.parametrize("name", [*backends.CPU, "reference"])  # too many rows

# temperature, top_k, top_p, min_p
SETTINGS = [
    (1.0, 0, 1.0, 0.0),
    (0.5, 5, 1.0, 0.0),
    (1.3, 0, 0.8, 0.0),
    (0.9, 0, 1.0, 0.1),
    (2.0, 40, 0.7, 0.3),
    (1e6, 3, 1.0, 0.0),
    (1.0, 0, 1e-9, 0.0),
    (1.0, 0, 1.0, 1.0),
]


def random_logits(rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0)) * 3


def sample(backend, logits, settings, draws, vocab_size=None):
    records = [
        Sample(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, draw=float(draw))
        for (temperature, top_k, top_p, min_p), draw in zip(settings, draws, strict=True)
    ]
    samples = samples_tensor(records, backend.device)
    return backend.sample(logits.to(backend.device), vocab_size or logits.shape[1], samples).cpu()


def test_triton_picks_what_the_reference_picks():
    settings = [*SETTINGS, (0.0, 0, 1.0, 0.0)] * 2
    logits, draws = random_logits(len(settings), 2500), torch.linspace(0, 0.99, len(settings))
    actual, expected = (
        sample(backends.make(name), logits, settings, draws, 2400)
        for name in ("triton", "reference")
    )
    assert actual.tolist() == expected.tolist()


def test_triton_finds_a_draw_on_either_side_of_each_edge_in_a_large_vocabulary():
    """The kernel's first run ends at 2,432, and its first tile at 2,048."""
    ids = [2047, 2048, 2431, 2432, 151_935]
    logits = torch.full((len(ids), 151_936), -torch.inf)
    logits[:, ids] = 0
    draws = (torch.arange(len(ids)) + 0.5) / len(ids)
    tokens = sample(backends.make("triton"), logits, [(1, 0, 1, 0)] * len(ids), draws)
    assert tokens.tolist() == ids


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # the second has many ties
@pytest.mark.parametrize("num_pivots", [2, 8])
def test_triton_keeps_exactly_the_tokens_within_top_k_and_top_p(dtype, num_pivots):
    """The last token is made the last to be kept, or the first not to be, and the draw takes it."""
    width = 128_256 if torch.cuda.is_available() else 3000
    ranked = random_logits(1, width)[0].to(dtype).float().sort(descending=True).values
    backend, rows, settings, expected = backends.make("triton"), [], [], []
    backend.num_pivots = num_pivots
    for top_k, top_p in [(1, 1), (50, 1), (0, 0.5), (0, 0.9), (200, 0.8)]:
        weights = ranked.double().exp()
        weights[ranked < ranked[top_k - 1]] = 0
        count = top_k
        if top_p < 1:  # moved to the middle of a token, so that no rounding decides
            shares = weights.cumsum(0) / weights.sum()
            count = int((shares < top_p).sum()) + 1
            top_p = shares[count - 2 : count].mean().item()
        count = int((ranked >= ranked[count - 1]).sum())
        for last in (count - 1, count):
            rows.append(torch.cat([ranked[:last], ranked[last + 1 :], ranked[last : last + 1]]))
            settings.append((1, top_k, top_p, 0))
            expected.append(width - 1 if last < count else count - 1)
    tokens = sample(backend, torch.stack(rows), settings, [1 - 2**-24] * len(rows))
    assert tokens.tolist() == expected


@not_interpreted
@pytest.mark.parametrize("setting", SETTINGS)
def test_even_draws_give_the_distribution_of_transformers(name, setting):
    temperature, top_k, top_p, min_p = setting
    logits, count = random_logits(1, 203), 2000
    scores = logits.double() / temperature
    for warper in (
        TopKLogitsWarper(top_k or 203),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(dim=1)[0]

    draws = torch.linspace(0, 1 - 2**-24, count)
    tokens = sample(backends.make(name), logits.repeat(count, 1), [setting] * count, draws)
    counts = tokens.bincount(minlength=203)
    assert (counts - expected * count).abs().max() <= 1.5
    assert not counts[expected == 0].any()


@not_interpreted
def test_each_row_of_a_mixed_batch_is_as_if_alone(name):
    settings = [*SETTINGS, (0.0, 0, 1.0, 0.0)] * 3
    logits, draws = random_logits(len(settings), 1001), torch.linspace(0.05, 0.95, len(settings))
    together = sample(backends.make(name, threads=3), logits, settings, draws)
    backend = backends.make(name, threads=1)
    for row, setting in enumerate(settings):
        assert sample(backend, logits[row : row + 1], [setting], [draws[row]]) == together[row]


@every_back_end
def test_greedy_takes_the_lowest_id_among_equals_and_no_spare_row(name):
    logits = torch.zeros(2, 50)
    logits[:, [21, 33]], logits[:, 45] = 30, 99
    tokens = sample(backends.make(name), logits, [(0, 0, 1, 0), (1, 0, 1, 0)], [0, 0.999], 40)
    assert tokens.tolist() == [21, 33]


@pytest.mark.parametrize("temperature", [0, 1])
@every_back_end
def test_logits_that_are_not_finite_fail_only_their_row(name, temperature):
    logits = torch.full((4, 37), -torch.inf)
    logits[:3, 7] = 1
    logits[0, 36], logits[1, 3] = torch.nan, torch.inf
    tokens = sample(backends.make(name), logits, [(temperature, 5, 0.9, 0)] * 4, [0.5] * 4)
    assert tokens.tolist() == [-1, -1, 7, -1]


@pytest.mark.parametrize("top", [0, 1, 20])
@every_back_end
def test_logprobs(name, top):
    logits, tokens = random_logits(3, 1001) - 100, torch.tensor([0, 500, 989], dtype=torch.int32)
    backend = backends.make(name)
    results = backend.logprobs(logits.to(backend.device), 990, tokens.to(backend.device), top)
    ids, values = (result.cpu() for result in results)
    assert torch.equal(ids[:, 0], tokens)
    assert ids[:, 1:].tolist() == logits[:, :990].argsort(descending=True)[:, :top].tolist()
    expected = logits.double().log_softmax(dim=1).gather(1, ids.long())
    torch.testing.assert_close(values.double(), expected, atol=1e-5, rtol=0)
