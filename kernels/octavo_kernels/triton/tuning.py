"""Chooses each product's tile for each size of batch, by timing the candidates on the card.

In deterministic mode the choice changes no answer. Every candidate adds in one order, and is used
only if, on this card, it gives the same float32 sums as the matrix's first tile.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from math import inf

import structlog
import torch
import triton
from torch import Tensor
from triton.errors import TritonError

from octavo_kernels.interface.backend import KernelMismatchError
from octavo_kernels.interface.graphs import Workload
from octavo_kernels.triton.checks.comparison import has_same_bits
from octavo_kernels.triton.product_tiles import Tile
from octavo_kernels.triton.products import BATCH_SIZES, Choice, Inputs, Launcher, Product, Shape
from octavo_kernels.triton.row_lists import list_by_torch
from octavo_kernels.triton.stopwatch import is_card_shared
from octavo_kernels.triton.tuning_record import Timings, TuningRecord

log = structlog.get_logger()

# After this, no candidate is compiled or timed, so that tuning ends within a minute. Time spent
# waiting for another worker counts too. Only the kernels that serving needs are still compiled.
BUDGET_SECONDS = 50.0
PATIENCE_SECONDS = 60.0  # the longest wait for another worker that is tuning
_TORCH_MARGIN = 1.02  # torch's product is chosen if its time is within this factor of our kernel's
# Up to this many rows, a separate launch for the activation costs a step more than a timing shows.
_MOST_FUSED_ROWS = 256
_UNCACHED_BYTES = 256 << 20  # a timing reads this much, so that it finds no weight in the L2 cache
_COMPARED_TOKENS = 19

Stopwatch = Callable[[Sequence[Product], Inputs, Choice], float]  # gives one product's seconds


class Tuner:
    """One run of tuning, over all the products that a back end has built."""

    def __init__(self, launcher: Launcher, workload: Workload, stopwatch: Stopwatch) -> None:
        self._launcher = launcher
        self._workload = workload
        self._stopwatch = stopwatch
        self._began = time.monotonic()
        self._objections: dict[str, dict[Tile, str | None]] = defaultdict(dict)  # by shape
        self._right_sums: dict[str, Tensor] = {}  # by shape: the sums of the shape's first tile
        self._disturbed: Timings = {}  # taken while another process used the card, so never saved

    def tune(self, record: TuningRecord) -> None:
        """Times what the record lacks, while there is time, and then chooses the tiles."""
        # Tables come last, since some are only ever looked up.
        shapes = sorted(self._launcher.shapes.values(), key=lambda each: each.products[0].is_table)
        with record.held(PATIENCE_SECONDS) as timings:
            untimed = [shape for shape in shapes if self._untimed_sizes(shape, timings)]
            for index, shape in enumerate(untimed):
                if self._has_time():
                    progress = f"{index + 1} of {len(untimed)}"
                    log.info("tuning a product", progress=progress, shape=shape.name)
                    self._time(shape, timings)
        num_unfinished = sum(bool(self._untimed_sizes(each, timings)) for each in shapes)
        if self._disturbed:
            log.warning("another process is using the card, so the next start tunes again")
        for name, by_size in self._disturbed.items():  # disturbed timings are better than none
            timings.setdefault(name, {}).update(by_size)
        # Choosing launches each likely tile, which would otherwise compile them one at a time.
        self._compile(shapes, lambda shape, size: _ranked(shape.products[0], size, timings)[0])
        for shape in shapes:
            for size in shape.batch_sizes(self._workload):
                shape.choices[size] = self._choose(shape.products[0], size, timings)
            objections = self._objections[shape.name]
            if rejected := {str(tile): why for tile, why in objections.items() if why}:
                log.warning("some tiles are not used", shape=shape.name, reasons=rejected)
        self._compile(shapes, lambda shape, size: shape.choices[size])
        log.info(
            "kernels tuned",
            shapes=len(shapes),
            from_record=len(shapes) - len(untimed),
            left_for_next_start=num_unfinished,
            seconds=round(time.monotonic() - self._began, 1),
            record=str(record.file),
        )

    def _has_time(self) -> bool:
        return time.monotonic() - self._began < BUDGET_SECONDS

    def _untimed_sizes(self, shape: Shape, timings: Timings) -> list[int]:
        sizes = shape.batch_sizes(self._workload)
        if self._launcher.card.is_interpreter:  # it is slow, and its times mean little
            sizes = sizes[:1]
        known = timings.get(shape.name, {})
        product = shape.products[0]
        names = {str(tile) for tile in (*product.tiles, product.last_resort(BATCH_SIZES[-1]))}
        return [size for size in sizes if names.isdisjoint(known.get(size, ()))]

    def _time(self, shape: Shape, timings: Timings) -> None:
        product = shape.products[0]
        sizes = self._untimed_sizes(shape, timings)
        tiles = list(dict.fromkeys(tile for size in sizes for tile in product.candidates(size)))
        inputs = trial_inputs(product, 1)
        threads = torch.get_num_threads()
        for start in range(0, len(tiles), threads):
            if self._has_time():
                some = tiles[start : start + threads]
                compile_together(
                    inputs.x.device, [partial(product.compile, inputs, t) for t in some]
                )
        is_shared = is_card_shared(inputs.x.device)
        for size in sizes:
            if (micros := self._time_size(shape, size)) is None:
                return
            was_shared, is_shared = is_shared, is_card_shared(inputs.x.device)
            kept = self._disturbed if was_shared or is_shared else timings
            kept.setdefault(shape.name, {})[size] = micros

    def _time_size(self, shape: Shape, size: int) -> dict[str, float] | None:
        """Each usable candidate's microseconds, or None if the time runs out."""
        product = shape.products[0]
        inputs = trial_inputs(product, size)
        time_of = partial(self._stopwatch, _beyond_the_cache(shape.products, size), inputs)
        seconds: dict[Choice, float] = {}
        for tile in product.candidates(size):
            if not self._has_time():
                return None
            if self._is_usable(product, tile):
                seconds[tile] = time_of(tile)
        seconds = seconds or {product.last_resort(size): time_of(product.last_resort(size))}
        if product.suits_torch:
            # Torch's FP8 refuses some cards, sizes and types.
            with suppress(RuntimeError, ValueError):
                seconds["torch"] = time_of("torch")
        return {str(choice): 1e6 * each for choice, each in seconds.items()}

    def _choose(self, product: Product, size: int, timings: Timings) -> Choice:
        """The fastest usable candidate. Without timings, cuBLAS is the best guess."""
        ranked = _ranked(product, size, timings)
        if not (tile := next((each for each in ranked if self._is_usable(product, each)), None)):
            objection = self._objections[product.name][ranked[-1]]
            fault = f"has no usable tile: {objection}"
            raise KernelMismatchError("multiply", fault, f"{product.name}, {size} rows")
        if not self._allows_torch(product, size):
            return tile
        if not (micros := timings.get(product.name, {}).get(size)):
            # Torch may refuse FP8.
            return "torch" if product.matrix.input_dtype.itemsize > 1 else tile
        limit = _TORCH_MARGIN * micros.get(str(tile), inf)
        return "torch" if "torch" in micros and micros["torch"] <= limit else tile

    def _allows_torch(self, product: Product, size: int) -> bool:
        launcher = self._launcher
        if launcher.deterministic or launcher.card.is_interpreter or not product.suits_torch:
            return False
        return size > _MOST_FUSED_ROWS or (product.activation == "none" and not product.is_gated)

    def _is_usable(self, product: Product, tile: Tile) -> bool:
        """Whether the card can launch the tile, and in deterministic mode with the same bits."""
        objections = self._objections[product.name]
        if tile not in objections:
            objections[tile] = self._objection(product, tile)
        return not objections[tile]

    def _objection(self, product: Product, tile: Tile) -> str | None:
        deterministic = self._launcher.deterministic
        if self._launcher.card.is_interpreter and not deterministic:
            return None
        inputs = trial_inputs(product, _COMPARED_TOKENS)
        try:
            sums = product.sums(inputs, tile)
        except (TritonError, RuntimeError) as error:  # too little shared memory, or a failed pass
            if tile == product.tiles[0] or isinstance(error, torch.OutOfMemoryError):
                raise
            return " ".join(repr(error).split())[-200:]
        if tile == product.tiles[0]:
            self._right_sums[product.name] = sums
        elif deterministic:
            self._is_usable(product, product.tiles[0])
            if not has_same_bits(sums, self._right_sums[product.name]):
                return "its sums have other bits"
        return None

    def _compile(self, shapes: Sequence[Shape], choose: Callable[[Shape, int], Choice]) -> None:
        """Also compiles the variant for adapters, so that no request waits for a kernel."""
        compilations = (
            partial(product.compile, trial_inputs(product, 1), choice, activates=activates)
            for shape in shapes
            for product in shape.products[:1]
            for choice in {choose(shape, size) for size in shape.batch_sizes(self._workload)}
            if isinstance(choice, Tile)
            for activates in {True, not (self._workload.has_adapters and product.stack is None)}
        )
        compile_together(self._launcher.like.device, compilations)


def _ranked(product: Product, size: int, timings: Timings) -> list[Tile]:
    """The tiles in the order to try them: the timed ones from the fastest, and then the default."""
    micros = timings.get(product.name, {}).get(size, {})
    timed = [tile for tile in product.candidates(size) if str(tile) in micros]
    timed.sort(key=lambda tile: micros[str(tile)])
    return [*timed, product.default(size), *product.candidates(size), product.last_resort(size)]


def trial_inputs(product: Product, num_tokens: int) -> Inputs:
    """A seeded batch. For experts, each token chooses among them at random."""
    device = product.launcher.like.device
    matrix = product.matrix
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(min(num_tokens, _COMPARED_TOKENS), matrix.num_inputs, generator=generator)
    x = rows.to(device)[torch.arange(num_tokens, device=device) % len(rows)]
    if matrix.input_dtype.itemsize == 1:
        return Inputs((16 * x).to(matrix.input_dtype), x.new_ones(num_tokens))
    row_lists = None
    if stack := product.stack:
        ids = torch.rand(num_tokens, stack.num_experts, generator=generator).topk(stack.top_k)[1]
        row_lists = list_by_torch(ids.flatten().to(device), stack.num_experts, num_tokens)
    return Inputs(x.to(matrix.input_dtype), row_lists=row_lists)


def compile_together(device: torch.device, compilations: Iterable[Callable[[], None]]) -> None:
    """Compiles on all of the worker's threads. A failed kernel raises its error when launched."""
    # A kernel asks the current device for its architecture, and a new thread starts on device 0.
    select = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    with (
        ThreadPoolExecutor(torch.get_num_threads(), initializer=select) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        for compilation in compilations:
            compilation()


def _beyond_the_cache(products: Sequence[Product], num_tokens: int) -> Sequence[Product]:
    """As many of the model's layers as a timing needs to overflow the L2 cache."""
    first = products[0]
    share = min(1, num_tokens * first.stack.top_k / first.stack.num_experts) if first.stack else 1
    count = 1 + int(_UNCACHED_BYTES / (share * first.matrix.num_bytes))
    return products[: 1 if first.launcher.card.is_interpreter else count]
