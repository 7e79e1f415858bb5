"""The checks of its kernels and its graphs that a worker makes before it reports ready."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from octavo_common import wire
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Assignment
from octavo_kernels.interface import Backend, KernelMismatchError, ModelShapes, Workload
from octavo_worker.execution.graphs import Graphs
from octavo_worker.execution.runner import Runner
from octavo_worker.execution.staging import Arrays, Tensors
from octavo_worker.models.base import Model
from octavo_worker.sampling import sampler

# A graph launches the same kernels as its eager run. cuBLAS and NCCL may still round otherwise.
_GRAPH_TOLERANCE = 0.05
_ADVICE = "This device would give wrong tokens, so use --backend reference here"


def workload_of(models: Sequence[Model], assignment: Assignment) -> Workload:
    """What the back end tunes and checks its kernels for."""
    shapes = []
    for model in models:
        model.set_max_len(1)  # which gives the RoPE tables their widths
        layers = [layer.attention for layer in model.layers]
        shapes.append(ModelShapes(model.shape, layers, model.logits_width))
    max_tokens = assignment.max_num_batched_tokens
    return Workload(
        shapes,
        assignment.model.vocab_size,
        assignment.block_size,
        max_tokens,
        max_samples=max(wire.max_samples(assignment.max_num_seqs), sampler.SCORED_ROWS),
        has_adapters=assignment.max_loras > 0,
    )


def check_kernels(backend: Backend, workload: Workload) -> None:
    try:
        backend.check(workload)
    except KernelMismatchError as error:
        raise FatalError(f"{error}. {_ADVICE}") from error


def check_graphs(runner: Runner, backend: Backend, vocab_size: int) -> None:
    """Replays some graphs on inputs that they were not captured with, beside their eager runs.

    Every row has the same token. So in deterministic mode, each must have the bits of a lone row.
    """
    forward, sampling = runner.forward_graphs, runner.sampling_graphs
    if not (forward and sampling):
        return
    alone = None
    for size in _checked_sizes(forward, backend):
        arrays = dict(forward.stand_in(size, 1, with_adapters=False))
        arrays["token_ids"] = np.full(size, vocab_size // 2, np.int32)
        arrays["slot_mapping"][::size] = 0  # the first token writes the slot that all read
        name = f"the forward pass of {size} tokens"
        hidden = _replayed(forward, name, arrays, partial(_first_rows, size))
        alone = hidden if alone is None else alone
        if backend.is_batch_invariant and not _is_near(hidden, alone.expand_as(hidden), 0):
            raise FatalError(f"{name} gives a row other bits than it has alone. {_ADVICE}")
    for size in _checked_sizes(sampling, backend):
        wanting = {"samples_with_logprobs": np.arange(size), "top_logprobs": np.ones(size)}
        drawn = {"temperature": np.ones(size), "top_p": np.ones(size), "draw": np.full(size, 0.3)}
        arrays = dict(sampler.padded(drawn | wanting, size, vocab_size))
        _replayed(sampling, f"the sampling of {size} rows", arrays, _best_logprobs)


def _checked_sizes(graphs: Graphs, backend: Backend) -> list[int]:
    """Triton's interpreter would take minutes over a large one."""
    return graphs.sizes[:2] if backend.device.type == "cpu" else graphs.sizes[::8]


def _replayed(
    graphs: Graphs, name: str, arrays: Arrays, part: Callable[[Tensors], Tensor]
) -> Tensor:
    """The graph's result, which must be that of the eager run."""
    staged = graphs.staging.upload(arrays)
    replayed = part(graphs.replay(staged)).clone()
    if not _is_near(replayed, part(graphs.run_eagerly(staged)), _GRAPH_TOLERANCE):
        advice = "This device would give wrong tokens, so set --enforce-eager here"
        raise FatalError(f"the graph of {name} differs from its kernels run one by one. {advice}")
    return replayed


def _first_rows(count: int, outputs: Tensors) -> Tensor:
    return outputs["hidden"][:count]


def _best_logprobs(outputs: Tensors) -> Tensor:
    """The logprobs of each row's sampled token and of its likeliest token."""
    return outputs[sampler.SAMPLED_LOGPROBS][:, :2]


def _is_near(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Values that are not finite must be so in both."""
    both = torch.stack([actual, expected]).float()
    ours, theirs = both.nan_to_num(0, 0, 0)
    is_finite = both.isfinite()
    return bool(
        is_finite[0].equal(is_finite[1]) and (ours - theirs).norm() <= tolerance * theirs.norm()
    )
