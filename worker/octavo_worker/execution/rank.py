"""One process's part of a worker: loads what the scheduler assigns, and runs its steps."""

import gc
import hashlib
import json
from contextlib import suppress
from importlib.metadata import version

import structlog
import torch

from octavo_common import progress
from octavo_common.architectures import Config
from octavo_common.cache_specs import FullAttention, KVLayout, SlidingWindow
from octavo_common.errors import FatalError
from octavo_common.protos import worker_pb2 as pb
from octavo_kernels import selection
from octavo_kernels.interface import Backend, BackendUnavailableError
from octavo_worker import models
from octavo_worker.config import WorkerConfig
from octavo_worker.execution import self_check, speculation
from octavo_worker.execution.adapter_receiver import AdapterReceiver
from octavo_worker.execution.draft_runner import DraftRunner
from octavo_worker.execution.profiling import warm_up_steps
from octavo_worker.execution.runner import Runner, StartedStep
from octavo_worker.execution.shard import Shard
from octavo_worker.loading import capacity, draft_model, resources
from octavo_worker.loading.checkpoint import Checkpoint
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Model
from octavo_worker.sampling.logit_edits import LogitEditor

log = structlog.get_logger()

_LOAD_ATTEMPTS = 3
_STEP_FIX = "lower --max-num-batched-tokens or --max-num-seqs"
_READ_AHEAD_FRACTION = 0.5  # of the free host memory, which a GPU worker has no other use for yet


class Rank:
    """The model, or one tensor-parallel shard of it, on one device, with its KV cache."""

    backend: Backend
    _model: Model
    _checkpoint: Checkpoint
    _adapter_receiver: AdapterReceiver

    def __init__(self, config: WorkerConfig, device: torch.device, shard: Shard) -> None:
        self._config = config
        self._device = device
        self._shard = shard
        if device.type == "cuda":  # launches, events and streams all go to the current device
            torch.cuda.set_device(device.index or 0)
        self.assignment = pb.Assignment()  # the last that it has loaded weights for
        self._draft_model: Model | None = None
        self.runner: Runner | None = None
        self.draft_runner: DraftRunner | None = None
        self._at_ready: dict[str, int] | None = None  # `_counts`, before the first real step

    def prepare(self, assignment: pb.Assignment) -> pb.Ready:
        """Loads the assigned weights, unless it has them already, and makes an empty KV cache."""
        self.release()
        assignment = capacity.with_defaults(assignment, self._gpu_bytes())
        if self._needs_other_weights(assignment):
            with resources.out_of_memory(
                "the weights",
                "raise --tensor-parallel-size, or set --quantization or a narrower --dtype",
            ):
                self._draft_model = None
                self._load(assignment.model)
                model = self._model
                model.shape = capacity.grouped(model.shape, model.windows, assignment)
                self._draft_model = draft_model.load(assignment, self._config, self.backend)
            resources.trim_heap()
        self.assignment = assignment
        config = self._config
        backend = self.backend
        shard = self._shard
        backend.adapters.reset(assignment.max_loras)
        self._adapter_receiver = AdapterReceiver(backend, shard)

        loaded = list(filter(None, (self._model, self._draft_model)))
        workload = self_check.workload_of(loaded, assignment)
        with resources.out_of_memory("tuning and checking the kernels", _STEP_FIX):
            self_check.tune_and_check_kernels(backend, workload)
        torch.cuda.empty_cache()  # or the memory profile would count the checks' freed tensors

        layout = self._layout(assignment)
        num_groups = len(layout.groups)
        block_bytes = sum(backend.block_bytes(each.shape, assignment.block_size) for each in loaded)
        num_blocks = capacity.count_blocks(
            config,
            assignment,
            backend.device,
            layout,
            block_bytes,
            lambda: self._profile(assignment, block_bytes),
        )
        num_blocks = shard.all_reduce_min(
            num_blocks, backend.device
        )  # one block table serves all ranks
        num_swap_blocks = capacity.count_swap_blocks(
            config, assignment, backend.device, num_groups, num_blocks, block_bytes
        )
        num_swap_blocks = shard.all_reduce_min(num_swap_blocks, backend.device)
        cache_mib = num_blocks * block_bytes >> 20
        with resources.out_of_memory(
            f"a KV cache of {cache_mib} MiB and {num_swap_blocks // num_groups} swap blocks",
            "set a smaller --kv-cache-size, --gpu-memory-utilization or --swap-blocks",
        ):
            if self.runner:  # from the profile, with its graphs
                self.runner.resize(num_blocks, num_swap_blocks)
                if self.draft_runner:
                    self.draft_runner.draft.resize(num_blocks, num_swap_blocks)
            else:
                self._make_runners(assignment, num_blocks, num_swap_blocks, num_blocks)
        log.info("KV cache made", num_blocks=num_blocks // num_groups, kv_cache_mib=cache_mib)

        numerics = [
            version("octavo"),
            backend.name,
            backend.numerics,
            shard.size,
            assignment.model.quantization,
            assignment.logprobs_mode,
        ]
        identity = json.dumps([self._weights_digest, assignment.model.config_json, numerics])
        ready = pb.Ready(
            backend=backend.name,
            num_blocks=num_blocks,
            num_swap_blocks=num_swap_blocks,
            weights_digest=self._weights_digest,
            fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:16],
            max_num_batched_tokens=layout.token_budget,
            max_num_seqs=assignment.max_num_seqs,
            kv_groups=[spec.message() for spec in layout.groups],
            speculation=speculation.choose_method(assignment, backend),
        )
        assert self.runner
        draft = self.draft_runner.draft if self.draft_runner else None
        speculation.add_timings(ready, assignment, self.runner, draft)
        self._at_ready = self._counts()
        return ready

    def start(self, step: pb.Step) -> StartedStep:
        assert self.runner, "a step came before the assignment"
        is_received = True
        if step.HasField("adapter_piece"):
            is_received = self._adapter_receiver.receive(step.adapter_piece)
            if is_received and step.adapter_piece.is_last and self.runner.forward_graphs:
                self.runner.forward_graphs.capture_all(with_adapters=True)
        started = (self.draft_runner or self.runner).start(step)
        return started if is_received else _with_failed_adapter(started)

    def release(self) -> None:
        """Frees the KV caches and the graphs, once the device has finished with them."""
        if self.runner and self._at_ready and self.backend.captures_graphs:
            counts = self._counts()
            log.info("steps run", **{name: counts[name] - n for name, n in self._at_ready.items()})
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.runner = self.draft_runner = self._at_ready = None
        torch.cuda.empty_cache()

    def _counts(self) -> dict[str, int]:
        assert self.runner
        graphs = {"forward": self.runner.forward_graphs, "sampling": self.runner.sampling_graphs}
        return {
            "steps": self.runner.num_steps,
            **{f"{name}_graphs": g.replayed.total() if g else 0 for name, g in graphs.items()},
            "kernels_compiled": self.backend.num_kernels_compiled(),
        }

    def _gpu_bytes(self) -> int:
        """The memory of the smallest card among the ranks', so that all choose the same limits."""
        if self._device.type != "cuda":
            return 0
        own = torch.cuda.get_device_properties(self._device).total_memory
        return self._shard.all_reduce_min(own, self._device)

    def _layout(self, assignment: pb.Assignment) -> KVLayout:
        budget = assignment.max_num_batched_tokens
        windows = self._model.shape.group_windows
        groups = tuple(SlidingWindow(w) if w else FullAttention() for w in windows)
        return KVLayout(groups, assignment.block_size, budget)

    def _make_runners(
        self, assignment: pb.Assignment, num_blocks: int, num_swap_blocks: int, most_blocks: int
    ) -> None:
        """`most_blocks` is as many as the cache may come to have, which the RoPE tables cover."""
        layout = self._layout(assignment)
        longest = max(layout.max_len(most_blocks), layout.token_budget)  # a trial needs no cache
        made = []

        def make(model: Model, max_len: int, editor: LogitEditor | None = None) -> Runner:
            model.set_max_len(min(max_len, longest))
            runner = Runner(
                self.backend,
                model,
                self._shard,
                assignment,
                num_blocks=num_blocks,
                num_swap_blocks=num_swap_blocks,
                use_graphs=not self._config.enforce_eager,
                logit_editor=editor,
            )
            made.append((runner, max_len))
            return runner

        self.runner = make(self._model, assignment.model.max_len)
        if self._draft_model:
            editor = self.runner.logit_editor.for_drafts()
            draft = make(self._draft_model, assignment.draft_model.max_len, editor)
            self.draft_runner = DraftRunner(self.runner, draft)
        for runner, _ in made:
            self_check.check_graphs(runner, self.backend, assignment)
        # After every capture, since each empties torch's cache of the memory that these steps take.
        if self._device.type != "cpu":
            for runner, max_len in made:
                for step in warm_up_steps(assignment, max_len, runner.num_groups):
                    runner.start(step).result()

    def _profile(self, assignment: pb.Assignment, block_bytes: int) -> tuple[int, int]:
        """The GPU's free and total bytes, while the graphs and a full step's memory are held."""
        with resources.out_of_memory("a full step", f"{_STEP_FIX}, or set --enforce-eager"):
            self._make_runners(assignment, 1, 0, most_blocks=self._gpu_bytes() // block_bytes)
        return torch.cuda.mem_get_info(self._device)

    def _needs_other_weights(self, assignment: pb.Assignment) -> bool:
        """New files that are whole are loaded for a new scheduler, but never for the same one."""
        last = self.assignment
        if (assignment.model, assignment.draft_model) != (last.model, last.draft_model):
            return True
        if assignment.scheduler_id == last.scheduler_id:
            return False
        return not self._shard.all_reduce_min(
            int(not self._checkpoint.has_successor()), self._device
        )

    def _load(self, spec: pb.Model) -> None:
        """Loads the weights, again if their files change meanwhile, so as never to serve a mix."""
        path = self._config.model_path
        source = str(path.absolute()) if path else spec.source
        model_config = json.loads(spec.config_json)
        for _ in range(_LOAD_ATTEMPTS):
            self._checkpoint = Checkpoint(source, spec.revision or None, model_config)
            try:
                self._build_model(model_config, spec.quantization)
            except FatalError as error:
                if not self._checkpoint.has_changed():
                    advice = f"; is --model-path a copy of {spec.source}?" if path else ""
                    raise FatalError(f"{error}{advice}") from error
            finally:
                self._checkpoint.close()
            stamp = 0 if self._checkpoint.has_changed() else hash(self._checkpoint.stamp)
            if self._shard.all_equal(stamp, self._device) and stamp:
                log.info("model loaded", model=source, quantization=spec.quantization or None)
                return
            log.warning("the weights changed as they were loaded", model=source)
        raise FatalError(f"the weight files of {source} keep changing")

    def _build_model(self, model_config: Config, quantization: str) -> None:
        with suppress(AttributeError):
            del self.backend, self._model, self._adapter_receiver  # frees any old weights first
            gc.collect()
        self.backend = self._make_backend(self._checkpoint.dtype(self._device))
        if self._shard.rank == 0:
            self._checkpoint.hash_as_read(self._read_ahead_bytes())
        loader = LayerLoader(
            self._checkpoint, self.backend, self._shard, quantization, takes_adapters=True
        )
        with progress.bar("Loading the weights", self._checkpoint.progress):
            self._model = models.build(model_config, loader)
            self._weights_digest = self._checkpoint.digest() if self._shard.rank == 0 else ""

    def _read_ahead_bytes(self) -> int:
        """0 on a CPU, whose memory is for the weights. The page cache serves its second read."""
        if self._device.type == "cpu":
            return 0
        return int(resources.free_memory() * _READ_AHEAD_FRACTION / self._config.ranks_on_host)

    def _make_backend(self, stored_dtype: torch.dtype) -> Backend:
        """The back end that the options ask for. `auto` falls back to the reference one."""
        config = self._config
        name: str = config.backend
        if name == "auto":
            name = selection.best_for(self._device)
            if reason := selection.why_missing(name):
                log.warning(f"no {name} back end: using the slow reference back end", reason=reason)
                name = "reference"
        # Rounded down, because threads that spin past a quota get the whole container throttled.
        threads = config.threads or max(1, int(resources.usable_cores() / config.ranks_on_host))
        try:
            backend = selection.create(
                name,
                self._device,
                threads=threads,
                deterministic=config.deterministic,
                stored_dtype=stored_dtype,
                dtype=_dtype(config.dtype),
                kv_dtype=_dtype(config.kv_cache_dtype),
                compute_dtype=_dtype(config.compute_dtype),
                instruction_set=None
                if config.instruction_set == "auto"
                else config.instruction_set,
            )
        except BackendUnavailableError as error:
            raise FatalError(f"the {name} back end cannot run: {error}") from error
        log.info("back end chosen", backend=name, numerics=backend.numerics, threads=threads)
        if backend.warning:
            log.warning(backend.warning)
        return backend


def _with_failed_adapter(started: StartedStep) -> StartedStep:
    def result() -> pb.StepResult:
        answer = started.result()
        answer.adapter_failed = True
        return answer

    return started._replace(result=result)


def _dtype(name: str) -> torch.dtype | None:
    return None if name == "auto" else getattr(torch, name)
