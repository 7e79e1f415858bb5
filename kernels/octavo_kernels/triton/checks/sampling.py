"""Checks of the kernels that edit, mask and sample logits, at the model's own vocabulary."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from octavo_common.integers import cdiv
from octavo_common.wire import Sample
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.sampling import LogitEdits, TokenMasks, samples_tensor
from octavo_kernels.triton.checks.comparison import Comparison

# The logits of the only likely tokens. No draw or filter below falls near a boundary between two of
# these tokens, so rounding cannot change a sample.
_LIKELY = [30.0, 31.5, 29.0, 31.0]
_ROWS = [  # each filter changes its row's token
    Sample(draw=0.9),
    Sample(temperature=1, draw=0.05),
    Sample(temperature=2, top_k=2, draw=0.1),
    Sample(temperature=1, top_p=0.7, draw=0.05),
    Sample(temperature=1, min_p=0.15, draw=0.66),
]
_TOP = 3


def check_sampling(compare: Comparison, vocab_size: int, width: int) -> None:
    """`width` is the width of the head's logits, which may have spare columns."""
    if vocab_size < len(_LIKELY):
        return
    case = f"a vocabulary of {vocab_size}"
    logits = compare.random(len(_ROWS), width).float()
    likely = torch.linspace(0, vocab_size - 1, len(_LIKELY)).long()
    logits[:, likely] = logits.new_tensor(_LIKELY)
    samples = samples_tensor(_ROWS, logits.device)
    ints = compare.ints
    tokens = ints(range(len(_ROWS))) % vocab_size

    counts = (2 * compare.random(3, vocab_size)).abs().int()
    biases = compare.random(2, vocab_size).float()
    penalty = logits.new_full((3,), 1.3)
    drafted = ints([-1, -1, vocab_size - 1])
    edits = LogitEdits(
        ints([3, 0, 1]),
        ints([1, 2, 2]),
        ints([1, 0, 0]),
        penalty,
        penalty / 2,
        penalty / 3,
        drafted,
        counts,
        biases,
    )
    words = (1e8 * compare.random(2, cdiv(vocab_size, 32)).float()).int()
    masks = TokenMasks(ints([2, 0]), ints([0, 1]), words)

    def edited(backend: Backend) -> Tensor:
        backend.edit_logits(own := logits.clone(), edits)
        return own - logits

    def masked(backend: Backend) -> Tensor:
        backend.mask_logits(own := logits.clone(), masks)
        return own

    def logprobs(part: int, backend: Backend) -> Tensor:
        return backend.logprobs(logits, vocab_size, tokens, _TOP)[part]

    checks: list[tuple[str, Callable[..., object], Callable[[Backend], Tensor]]] = [
        ("edit_logits", compare.close, edited),
        ("mask_logits", compare.equal, masked),
        ("sample", compare.equal, lambda backend: backend.sample(logits, vocab_size, samples)),
        ("logprobs", compare.equal, partial(logprobs, 0)),
        ("logprobs", compare.close, partial(logprobs, 1)),
    ]
    for kernel, judge, run in checks:
        judge(kernel, case, partial(run, compare.backend), run(compare.reference))
