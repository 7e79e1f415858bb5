"""One process's part of a worker: loads what the scheduler assigns, and runs its steps."""

from collections.abc import Callable

import structlog
import torch

from octavo_common.protos import worker_pb2 as pb
from octavo_kernels.interface.backend import Backend
from octavo_worker.config import WorkerConfig
from octavo_worker.device import staging
from octavo_worker.device.shard import Shard
from octavo_worker.execution.adapter_receiver import AdapterReceiver
from octavo_worker.execution.draft_runner import DraftRunner
from octavo_worker.execution.runner import Runner, StartedStep, StartSampling, with_result_edit
from octavo_worker.startup import capacity, ready, runners, self_check, weights

log = structlog.get_logger()


class Rank:
    """The model, or one tensor-parallel shard of it, on one device, with its KV cache."""

    def __init__(self, config: WorkerConfig, device: torch.device, shard: Shard) -> None:
        self._config = config
        self._device = device
        self._shard = shard
        if device.type == "cuda":  # launches, events and streams all go to the current device
            torch.cuda.set_device(device.index or 0)
        self.assignment = pb.Assignment()  # the last one, with the worker's defaults filled in
        self.weights: weights.Weights | None = None
        self.runner: Runner | None = None
        self.draft_runner: DraftRunner | None = None
        self._adapters: AdapterReceiver | None = None
        self._start_sampling: StartSampling | None = None  # of a paused step
        self._counts_at_ready: dict[str, int] | None = None

    @property
    def backend(self) -> Backend:
        assert self.weights
        return self.weights.backend

    def prepare(self, assignment: pb.Assignment) -> pb.Ready:
        """Loads the assigned weights, unless it has them already, and makes an empty KV cache."""
        config, device, shard = self._config, self._device, self._shard
        self.release()
        assignment = capacity.with_defaults(assignment, capacity.gpu_bytes(device, shard))
        if not (self.weights and self.weights.still_serve(self.assignment, assignment, shard)):
            self.weights = None  # so that the old weights are freed first
            self.weights = weights.load(assignment, config, device, shard)
        self.assignment = assignment
        model = self.weights.models[0]
        has_drafts = bool(capacity.speculation_method(assignment, self.backend))
        model.shape = capacity.arranged(
            model.shape, model.cache_specs, assignment, has_drafts=has_drafts
        )
        self.backend.adapters.reset(assignment.max_loras)
        self._adapters = AdapterReceiver(self.backend, shard)
        self_check.tune_and_check_kernels(self.backend, self.weights.models, assignment)
        made, num_swap_blocks = runners.make(self.weights, assignment, config, shard)
        self.runner = made[0]
        self.draft_runner = DraftRunner(*made) if len(made) > 1 else None
        message = ready.describe(self.weights, made, assignment, num_swap_blocks)
        self._counts_at_ready = self._counts()
        return message

    def start(self, step: pb.Step) -> StartedStep:
        """Queues all of the step's work on the device."""
        return self._forward(step)(step)

    def pause(self, step: pb.Step) -> Callable[[], bool]:
        """Queues the step's forward pass only. Returns a function that tells if that is done."""
        self._start_sampling = self._forward(step)
        return staging.progress_mark(self._device)

    def resume(self, step: pb.Step) -> StartedStep:
        """Queues the paused step's sampling. `step` is that step, with any masks added since."""
        start_sampling, self._start_sampling = self._start_sampling, None
        assert start_sampling
        return start_sampling(step)

    def release(self) -> None:
        """Frees the KV caches and the graphs, once the device has finished with them."""
        if self._counts_at_ready and self.backend.captures_graphs:
            counts = {name: n - self._counts_at_ready[name] for name, n in self._counts().items()}
            log.info("steps run", **counts)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.runner = self.draft_runner = self._adapters = None
        self._start_sampling = self._counts_at_ready = None
        torch.cuda.empty_cache()

    def _forward(self, step: pb.Step) -> StartSampling:
        assert self.runner and self._adapters, "a step came before the assignment"
        runner = self.draft_runner or self.runner
        if step.HasField("adapter_piece"):
            if not self._adapters.receive(step.adapter_piece):
                return with_result_edit(runner.forward(step), _mark_adapter_failed)
            if step.adapter_piece.is_last and self.runner.forward_graphs:
                self.runner.forward_graphs.capture_all(with_adapters=True)
        return runner.forward(step)

    def _counts(self) -> dict[str, int]:
        assert self.runner
        graphs = {"forward": self.runner.forward_graphs, "sampling": self.runner.sampling_graphs}
        return {
            "steps": self.runner.num_steps,
            **{f"{name}_graphs": g.replayed.total() if g else 0 for name, g in graphs.items()},
            "kernels_compiled": self.backend.num_kernels_compiled(),
        }


def _mark_adapter_failed(result: pb.StepResult) -> None:
    result.adapter_failed = True
