"""Matrix products on a GPU: each launches the tile that has been chosen for its shape and batch."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface.graphs import Workload
from octavo_kernels.interface.layers import Activation
from octavo_kernels.triton import product_tiles
from octavo_kernels.triton.card import MAX_REGISTERS, Card
from octavo_kernels.triton.kernels import product
from octavo_kernels.triton.packing import Matrix
from octavo_kernels.triton.product_tiles import Tile
from octavo_kernels.triton.row_lists import RowLists
from octavo_kernels.triton.rowwise import TritonPointwise

# A batch uses the choice for the smallest of these sizes that holds it, or else for the largest.
BATCH_SIZES = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
Choice = Tile | Literal["torch"]  # "torch" is cuBLAS, or another of torch's own products

_PREFETCHED_BYTES = 3 << 20  # of a matrix. Prefetching more would slow the previous kernel
_NUM_COUNTERS = 1 << 13  # one for each tile of the largest product that is split


class Inputs(NamedTuple):
    """A batch, as the product kernel reads it."""

    x: Tensor
    scales: Tensor | None = None  # float32 [rows], if `x` has 8 bits
    row_lists: RowLists | None = None  # each expert's places. `x` has a row for each token or place

    @property
    def num_tokens(self) -> int:
        return self.row_lists.members.shape[1] if self.row_lists else len(self.x)


class Stack(NamedTuple):
    """The experts whose matrices a `Matrix` holds."""

    experts: list[int]
    num_experts: int  # of the layer
    top_k: int


@dataclass
class Launcher:
    """What one back end's products share."""

    card: Card
    like: Tensor  # has the activations' device and type
    deterministic: bool
    shapes: dict[str, "Shape"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # For `arrives_last`. Kernels run one at a time, and each leaves the counters at 0.
        self.counters = self.like.new_zeros(_NUM_COUNTERS, dtype=torch.int32)

    def activate(self, y: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        """If `is_gated`, a row of `y` is a gate and then an up projection."""
        if activation == "none" and not is_gated:
            return y
        return TritonPointwise(self.card, activation)(*y.chunk(1 + is_gated, dim=1))


@dataclass
class Shape:
    """Products with the same kernel variant and size, which share their choices of tile."""

    products: list["Product"]
    choices: dict[int, Choice]  # for each of the BATCH_SIZES

    @property
    def name(self) -> str:
        return self.products[0].name

    def batch_sizes(self, workload: Workload) -> list[int]:
        """The BATCH_SIZES that the workload can reach."""
        most = workload.max_samples if self.products[0].is_table else workload.max_tokens
        return list(BATCH_SIZES[: bisect_left(BATCH_SIZES, most) + 1])


class Product:
    """`activation(x @ matrix.T + bias)`, for one matrix or for a stack of experts.

    If `is_gated`, each matrix has its gate's rows, and then those of its up projection.
    """

    def __init__(
        self,
        launcher: Launcher,
        matrix: Matrix,
        bias: Tensor | None = None,
        activation: Activation = "none",
        is_gated: bool = False,
        stack: Stack | None = None,
        *,
        is_table: bool = False,
    ) -> None:
        self.is_table = is_table  # as a head, a table has a row for each sample, and not each token
        self.launcher = launcher
        self.matrix = matrix
        self.stack = stack
        self._bias = bias
        self.activation = activation
        self.is_gated = is_gated
        self.num_stored_outputs = matrix.num_rows // (len(stack.experts) if stack else 1)
        self.num_outputs = self.num_stored_outputs // (1 + is_gated)
        self.tiles = product_tiles.all_tiles(
            launcher.card,
            matrix,
            is_stack=stack is not None,
            activates_all=activation != "none" and not is_gated,
            deterministic=launcher.deterministic,
        )
        self._segment_depth = matrix.num_inputs if stack else product_tiles.segment_depth(matrix)
        self._num_segments = triton.cdiv(matrix.num_inputs, self._segment_depth)
        self._experts = None
        if stack:
            padding = [-1] * (triton.next_power_of_2(len(stack.experts)) - len(stack.experts))
            self._experts = launcher.like.new_tensor(stack.experts + padding, dtype=torch.int32)
        self.name = self._describe()
        if self.name not in launcher.shapes:
            launcher.shapes[self.name] = Shape([], {n: self.default(n) for n in BATCH_SIZES})
        self._choices = launcher.shapes[self.name].choices
        launcher.shapes[self.name].products.append(self)

    def choice(self, num_tokens: int) -> Choice:
        index = min(bisect_left(BATCH_SIZES, num_tokens), len(BATCH_SIZES) - 1)
        return self._choices[BATCH_SIZES[index]]

    def candidates(self, num_tokens: int) -> list[Tile]:
        rows = num_tokens
        if self.stack:  # twice the mean, since experts are uneven
            rows = min(rows, triton.cdiv(2 * rows * self.stack.top_k, self.stack.num_experts))
        return product_tiles.suited(self.tiles, rows)

    def default(self, num_tokens: int) -> Tile:
        """The choice without timings: the largest tile that gives each SM a program."""

        def merit(tile: Tile) -> tuple[int, int]:
            programs, splits = self._grid(tile, num_tokens)
            return min(programs * splits, self.launcher.card.num_sms), tile.rows * tile.columns

        return max(self.candidates(num_tokens), key=merit)

    def last_resort(self, num_tokens: int) -> Tile:
        """The first tile, which may be slow.

        For a card on which every candidate changes the bits.
        """
        first = self.tiles[0]
        return (
            first if num_tokens <= product_tiles.MOST_SPLIT_ROWS else first._replace(splits=False)
        )

    @property
    def suits_torch(self) -> bool:
        """Whether torch has a product for this matrix."""
        matrix = self.matrix
        if self.stack or matrix.is_unpacked or matrix.fields.scalings is not None:
            return False
        return matrix.input_dtype != torch.int8

    def __call__(
        self,
        inputs: Inputs,
        choice: Choice | None = None,
        *,
        output: Tensor | None = None,
        activates: bool = True,
    ) -> Tensor:
        """Without `activates`, the result has every stored output, before the activation."""
        choice = choice or self.choice(inputs.num_tokens)
        if not isinstance(choice, Tile):
            y = self._by_torch(inputs)
            return self.launcher.activate(y, self.activation, self.is_gated) if activates else y
        if output is None:
            output = self._new_output(inputs, activates)
        self._launch(output, inputs, choice, activates=activates)
        return output

    def sums(self, inputs: Inputs, tile: Tile) -> Tensor:
        """The float32 sums, from the same kernel variant that `__call__` launches."""
        output = self._new_output(inputs, activates=True)
        return self._launch(output, inputs, tile, keeps_sums=True)[0, :, : self.num_stored_outputs]

    def compile(self, inputs: Inputs, tile: Tile, *, activates: bool = True) -> None:
        self._launch(self._new_output(inputs, activates), inputs, tile, activates, warmup=True)

    def _new_output(self, inputs: Inputs, activates: bool) -> Tensor:
        width = self.num_outputs if activates else self.num_stored_outputs
        return self.launcher.like.new_empty((self._num_places(inputs.num_tokens), width))

    def _num_places(self, num_tokens: int) -> int:
        return num_tokens * (self.stack.top_k if self.stack else 1)

    def _num_row_tiles(self, tile: Tile, num_tokens: int) -> int:
        """For experts, the most that any routing needs."""
        places = self._num_places(num_tokens)
        used = min(places, len(self.stack.experts)) if self.stack else 1
        return (places - used) // tile.rows + used

    def _grid(self, tile: Tile, num_tokens: int) -> tuple[int, int]:
        column_tiles = triton.cdiv(self.num_stored_outputs, tile.columns)
        splits = self._num_segments if tile.splits else 1
        return self._num_row_tiles(tile, num_tokens) * column_tiles, splits

    def _prefetched(self, tile: Tile, num_tokens: int) -> int:
        """How many inputs' weights each program prefetches while the previous kernel runs."""
        if self._num_row_tiles(tile, num_tokens) > 1:
            return 0
        share = min(1, _PREFETCHED_BYTES / self.matrix.num_bytes)
        return int(share * self.matrix.num_inputs / self._grid(tile, num_tokens)[1])

    def _launch(
        self,
        output: Tensor,
        inputs: Inputs,
        tile: Tile,
        activates: bool = True,
        *,
        keeps_sums: bool = False,
        warmup: bool = False,
    ) -> Tensor:
        """Returns the kernel's scratch space."""
        launcher = self.launcher
        matrix = self.matrix
        num_tokens = inputs.num_tokens
        grid = _, splits = self._grid(tile, num_tokens)
        assert splits == 1 or grid[0] <= _NUM_COUNTERS
        segments = "split" if splits > 1 else "none"
        if splits < self._num_segments and launcher.deterministic:
            segments = "in turn"
        parts = splits if splits > 1 or keeps_sums else 0
        allocate = output.new_zeros if keeps_sums else output.new_empty
        width = triton.cdiv(self.num_stored_outputs, tile.columns) * tile.columns
        scratch = allocate((parts, len(output), width), dtype=torch.float32)
        product.multiply.run(
            output,
            inputs.x,
            inputs.scales,
            matrix.fields,
            self._bias,
            inputs.row_lists and product.Routed(self._experts, *inputs.row_lists),
            scratch,
            launcher.counters,
            num_tokens,
            self._num_row_tiles(tile, num_tokens),
            len(output) // len(inputs.x),
            output.shape[1],
            matrix.num_rows,
            matrix.num_inputs,
            self._segment_depth,
            self._prefetched(tile, num_tokens),
            int(keeps_sums),
            LAYOUT=matrix.layout,
            ACTIVATION=self.activation if activates else "none",
            GATED=self.is_gated and activates,
            EXPERTS=0 if self._experts is None else len(self._experts),
            TILE=tile,
            SEGMENTS=segments,
            grid=grid,
            warmup=warmup,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            maxnreg=MAX_REGISTERS,
            enable_fp_fusion=False,  # the compiler might otherwise fuse in some tiles only
            **launcher.card.early_launch,
        )
        return scratch

    def _by_torch(self, inputs: Inputs) -> Tensor:
        fields = self.matrix.fields
        if inputs.scales is None:
            return functional.linear(inputs.x, fields.codes, self._bias)
        scales = inputs.scales[:, None], fields.row_scales[None, :]
        dtype = self.launcher.like.dtype
        return torch._scaled_mm(
            inputs.x, fields.codes.T, *scales, self._bias, out_dtype=dtype, use_fast_accum=True
        )

    def _describe(self) -> str:
        parts = [f"{self.num_outputs} x {self.matrix.num_inputs}", self.matrix.format]
        parts += ["bias"] * (self._bias is not None) + ["gated"] * self.is_gated
        parts += [self.activation] * (self.activation != "none")
        parts += ["table"] * self.is_table
        if stack := self.stack:
            parts.append(f"{len(stack.experts)} of {stack.num_experts} experts, top {stack.top_k}")
        return ", ".join(parts)
