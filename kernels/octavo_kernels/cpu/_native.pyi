from collections.abc import Sequence
import enum
from typing import Annotated

import numpy
from numpy.typing import NDArray


CACHE_PADDING: int = 4096

BFLOAT16_DEPTH: int = 32

def instruction_sets() -> list[str]: ...

def has_fast_bfloat16(instruction_set: str) -> bool: ...

class DType(enum.Enum):
    float32 = 0

    float16 = 1

    bfloat16 = 2

    int8 = 3

class Activation(enum.Enum):
    none = 0

    relu = 1

    silu = 2

    gelu = 3

    gelu_tanh = 4

    sigmoid = 5

    tanh = 6

    clamped_silu = 7

class BoundKernel:
    def __call__(self, rows: int) -> None: ...

def chain(kernels: Sequence[BoundKernel]) -> BoundKernel: ...

class Runtime:
    def __init__(self, instruction_set: str, threads: int) -> None: ...

    @property
    def lanes(self) -> int: ...

    @property
    def byte_depth(self) -> int: ...

    @property
    def product_seconds(self) -> float: ...

    @property
    def attention_seconds(self) -> float: ...

    @property
    def recurrence_seconds(self) -> float: ...

    @property
    def sampling_seconds(self) -> float: ...

    def norm(self, weight: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], bias: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None, epsilon: float, x: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], update: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')] | None, y: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu')]) -> BoundKernel: ...

    def section_norm(self, weights: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], sizes: Sequence[int], epsilon: float, x: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')]) -> BoundKernel: ...

    def pointwise(self, activation: Activation, scale: float, first_factor: int, x: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], factors: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')] | None, adds: bool, y: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')]) -> BoundKernel: ...

    def edit_logits(self, logits: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], rows: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], count_rows: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], bias_rows: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], repetition_penalty: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], presence_penalty: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], frequency_penalty: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], drafted_tokens: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], token_counts: Annotated[NDArray[numpy.int32], dict(shape=(None, None), order='C', device='cpu', writable=False)], biases: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu', writable=False)]) -> None: ...

    def mask_logits(self, logits: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], rows: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], mask_rows: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], bits: Annotated[NDArray[numpy.int32], dict(shape=(None, None), order='C', device='cpu', writable=False)]) -> None: ...

    def sample(self, logits: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], vocab_size: int, samples: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], tokens: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu')]) -> None: ...

    def logprobs(self, logits: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], vocab_size: int, tokens: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], ids: Annotated[NDArray[numpy.int32], dict(shape=(None, None), order='C', device='cpu')], values: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')]) -> None: ...

class AdapterRows:
    def __init__(self) -> None: ...

    def select(self, slots: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None) -> None: ...

class MatrixAdapters:
    def __init__(self, runtime: Runtime, batch: AdapterRows, inputs: int, outputs: Sequence[int]) -> None: ...

    def load(self, slot: int, panels: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')], dtype: DType, ranks: Sequence[int], scales: Sequence[float]) -> None: ...

    def unload(self, slot: int) -> None: ...

class MatrixSlicer:
    pass

class PackedMatrix:
    def __init__(self, runtime: Runtime, panels: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')], bias: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None, inputs: int, outputs: int, activation: Activation, gated: bool, dtype: DType, compute_dtype: DType) -> None: ...

    def multiply(self, x: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu')], y: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu')], first_column: int, adapters: MatrixAdapters | None) -> BoundKernel: ...

    def slicer(self) -> MatrixSlicer: ...

    def gather(self, ids: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], y: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')]) -> BoundKernel: ...

class PackedQuantizedMatrix:
    def __init__(self, runtime: Runtime, panels: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')], bias: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None, inputs: int, outputs: int, activation: Activation, gated: bool, bits: int, is_float: bool, scale_dtype: DType, group_size: int, order: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None, has_zeros: bool, has_mins: bool, has_sub_scales: bool, has_sub_mins: bool) -> None: ...

    def multiply(self, x: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu')], y: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu')], first_column: int, adapters: MatrixAdapters | None) -> BoundKernel: ...

    def slicer(self) -> MatrixSlicer: ...

    def gather(self, ids: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], y: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')]) -> BoundKernel: ...

class Experts:
    def __init__(self, runtime: Runtime, activation: Activation, top_k: int, normalize: bool, scales: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None) -> None: ...

    def add(self, gate: MatrixSlicer | None, up: MatrixSlicer, down: MatrixSlicer) -> None: ...

    def multiply(self, x: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu')], logits: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu', writable=False)], y: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')]) -> BoundKernel: ...

class PagedAttention:
    def __init__(self, runtime: Runtime, cache: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')], dtype: DType, num_blocks: int, block_size: int, piece_bytes: int) -> None: ...

    def add_reader(self, group: int, window: int, num_heads: int, num_kv_heads: int, head_size: int) -> None: ...

    def set_batch(self, positions: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], rope_rows: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], slot_mapping: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], query_starts: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], table_starts: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], block_tables: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> None: ...

    def attend(self, reader: int, plane: int, offset: int, columns: Sequence[int], scale: float, rotary: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu', writable=False)] | None, window: int, head_norms: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu', writable=False)] | None, norm_epsilon: float, normalizes_values: bool, sinks: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None, growth: float, growth_period: int, qkv: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], y: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu')]) -> BoundKernel: ...

class PagedRecurrence:
    def __init__(self, runtime: Runtime, pieces: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None), order='C', device='cpu')], num_layers: int, num_key_heads: int, heads_per_key: int, key_size: int, value_size: int, num_taps: int, num_slots: int, slot_floats: int, matrix_floats: int, layer_floats: int) -> None: ...

    def set_batch(self, states: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], block_tables: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> None: ...

    def recur(self, index: int, parts: Sequence[Sequence[int]], taps: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None), order='C', device='cpu', writable=False)], rates: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], biases: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], norm: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], norm_epsilon: float, inputs: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], y: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu')]) -> BoundKernel: ...
