"""Checks the kernels and the graphs on this device, before the worker reports ready."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from octavo_common import wire
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Assignment
from octavo_kernels.interface.backend import Backend, KernelMismatchError
from octavo_kernels.interface.graphs import ModelShapes, Workload
from octavo_worker.device import resources
from octavo_worker.device.staging import Arrays, Tensors
from octavo_worker.execution.graphs import ForwardGraphs, Graphs
from octavo_worker.execution.runner import Runner
from octavo_worker.heads import sampler
from octavo_worker.layers.attention import SelfAttention
from octavo_worker.layers.delta_net import DeltaNet
from octavo_worker.models.base import Model
from octavo_worker.startup.capacity import STEP_FIX

# A graph launches the same kernels as its eager run. cuBLAS and NCCL may round differently.
_GRAPH_TOLERANCE = 0.05
_ADVICE = "This device would give wrong tokens, so use --backend reference here"


def workload_of(models: Sequence[Model], assignment: Assignment) -> Workload:
    """What the back end tunes and checks its kernels for."""
    shapes = []
    for model in models:
        model.rotary.fill(1)  # which gives the RoPE tables their widths
        mixers = [layer.mixer for layer in model.layers]
        layers = [mixer.settings for mixer in mixers if isinstance(mixer, SelfAttention | DeltaNet)]
        shapes.append(ModelShapes(model.shape, layers, model.config["vocab_size"]))
    max_tokens = assignment.max_num_batched_tokens
    return Workload(
        shapes,
        assignment.model.vocab_size,
        assignment.block_size,
        max_tokens,
        max_samples=max(wire.max_samples(assignment.max_num_seqs), sampler.SCORED_ROWS),
        has_adapters=assignment.max_loras > 0,
    )


def tune_and_check_kernels(
    backend: Backend, models: Sequence[Model], assignment: Assignment
) -> None:
    workload = workload_of(models, assignment)
    try:
        with resources.out_of_memory("tuning and checking the kernels", STEP_FIX):
            backend.tune(workload)
            backend.check(workload)
    except KernelMismatchError as error:
        raise FatalError(f"{error}. {_ADVICE}") from error
    torch.cuda.empty_cache()  # or the memory profile would count the checks' freed tensors


def check_graphs(runner: Runner, backend: Backend, assignment: Assignment) -> None:
    """Replays some graphs on new inputs, and compares each result with an eager run's."""
    if runner.forward_graphs and runner.sampling_graphs:
        _check_forward(runner.forward_graphs, backend, assignment)
        _check_sampling(runner.sampling_graphs, backend, assignment.model.vocab_size)


def _check_forward(graphs: ForwardGraphs, backend: Backend, assignment: Assignment) -> None:
    """Every row has the same token. So in deterministic mode, decodes have a lone row's bits."""

    def hidden(size: int, query_len: int) -> Tensor:
        arrays = graphs.stand_in(size, query_len, with_adapters=False)
        arrays["token_ids"] = np.full(size, assignment.model.vocab_size // 2, np.int32)
        slots = np.arange(min(query_len, assignment.block_size))  # every slot that is read
        arrays["slot_mapping"].reshape(-1, size)[:, slots] = slots
        name = f"the forward pass of {size} tokens"
        return _replayed(graphs, name, arrays, lambda outputs: outputs["hidden"][:size])

    alone = hidden(1, 1)
    for size in _checked_sizes(graphs, backend)[1:]:
        decodes = hidden(size, 1)
        if backend.is_batch_invariant and not _is_near(decodes, alone.expand_as(decodes), 0):
            fault = f"the forward pass of {size} tokens gives a row other bits than it has alone"
            raise FatalError(f"{fault}. {_ADVICE}")
        hidden(size, size)  # a prompt, which may have a graph of its own


def _check_sampling(graphs: Graphs, backend: Backend, vocab_size: int) -> None:
    """The graph without logprobs gives only tokens, so a mask keeps rounding from changing them."""
    one_token = np.zeros(wire.mask_words(vocab_size), np.int32)
    one_token[-1] = 1
    for size in _checked_sizes(graphs, backend):
        drawn = {
            "samples": wire.ints(wire.pack_samples([wire.Sample(temperature=1, draw=0.3)] * size))
        }
        wanting: Arrays = {"samples_with_logprobs": np.arange(size), "top_logprobs": np.ones(size)}
        masked: Arrays = {"masked_samples": np.arange(size), "masks": one_token}
        for own, part in ((wanting, _best_logprobs), (masked, itemgetter("tokens"))):
            arrays = sampler.padded({**drawn, **own}, size, vocab_size)
            _replayed(graphs, f"the sampling of {size} rows", arrays, part)


def _checked_sizes(graphs: Graphs, backend: Backend) -> list[int]:
    """Triton's interpreter gets only small graphs, since a large one would take it minutes."""
    return graphs.sizes[:2] if backend.device.type == "cpu" else graphs.sizes[::8]


def _replayed(
    graphs: Graphs, name: str, arrays: Arrays, part: Callable[[Tensors], Tensor]
) -> Tensor:
    """The graph's result, which must be that of the eager run."""
    staged = graphs.staging.upload(arrays)
    replayed = part(graphs.replay(staged)).clone()
    tolerance = _GRAPH_TOLERANCE if replayed.is_floating_point() else 0
    if not _is_near(replayed, part(graphs.run_eagerly(staged)), tolerance):
        advice = "This device would give wrong tokens, so set --enforce-eager here"
        raise FatalError(f"the graph of {name} differs from its kernels run one by one. {advice}")
    return replayed


def _best_logprobs(outputs: Tensors) -> Tensor:
    """The logprobs of each row's sampled token and of its likeliest token."""
    return outputs[sampler.SAMPLED_LOGPROBS][:, :2]


def _is_near(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """A value that is not finite in one tensor must not be finite in the other."""
    both = torch.stack([actual, expected]).float()
    ours, theirs = both.nan_to_num(0, 0, 0)
    is_finite = both.isfinite()
    return bool(
        is_finite[0].equal(is_finite[1]) and (ours - theirs).norm() <= tolerance * theirs.norm()
    )
