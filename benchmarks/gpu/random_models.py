"""Models of real shapes with random weights, which need no download."""

import math
from typing import NamedTuple

import torch
import transformers

from octavo_common.protos.worker_pb2 import Assignment, Model
from octavo_kernels.interface.cache import CacheShape, Heads
from octavo_kernels.triton.backend import TritonBackend
from octavo_worker import models
from octavo_worker.device.shard import Shard
from octavo_worker.execution.runner import Runner
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.startup import self_check

BLOCK_SIZE = 16


class Shape(NamedTuple):
    """A model's sizes. The fields from `num_hidden_layers` to `vocab_size` are config.json's."""

    name: str
    family: str
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    experts: tuple[int, int] | None = None  # (all, chosen); each expert has `intermediate_size`

    def config(self, **others: object) -> transformers.PretrainedConfig:
        settings = dict(list(self._asdict().items())[2:-1]) | others
        if self.experts:
            settings |= {"moe_intermediate_size": self.intermediate_size, "norm_topk_prob": True}
            settings |= dict(zip(("num_experts", "num_experts_per_tok"), self.experts, strict=True))
        return transformers.AutoConfig.for_model(self.family, **settings)

    def attention(self, num_layers: int) -> CacheShape:
        heads = Heads(self.num_attention_heads, self.num_key_value_heads, self.head_dim)
        return CacheShape((heads,) * num_layers)

    @property
    def layer_weights(self) -> int:
        return self._weights(self.experts[0] if self.experts else 1)

    @property
    def active_weights(self) -> int:
        """The weights of a layer that one token reads."""
        return self._weights(self.experts[1] if self.experts else 1)

    def _weights(self, num_mlps: int) -> int:
        heads = 2 * (self.num_attention_heads + self.num_key_value_heads)
        return self.hidden_size * (heads * self.head_dim + 3 * num_mlps * self.intermediate_size)

    @property
    def head_weights(self) -> int:
        return self.hidden_size * self.vocab_size

    @property
    def kv_values(self) -> int:
        """The cached values of one token in one layer."""
        return 2 * self.num_key_value_heads * self.head_dim


LLAMA_8B = Shape("Llama-3.1-8B", "llama", 32, 4096, 14336, 32, 8, 128, 128256)
QWEN_600M = Shape("Qwen3-0.6B", "qwen3", 28, 1024, 3072, 16, 8, 128, 151936)
# A quarter of its layers and of its vocabulary, so that the head keeps its share of a step.
QWEN_MOE = Shape("Qwen3-30B-A3B", "qwen3_moe", 12, 2048, 768, 32, 4, 128, 37984, (128, 8))
TOY = Shape("a toy", "qwen3", 1, 32, 32, 2, 1, 16, 300)
TOY_MOE = TOY._replace(family="qwen3_moe", experts=(4, 2))


class RandomCheckpoint:
    """Stands in for a checkpoint, and makes each tensor that the model asks for."""

    def __init__(self, backend: TritonBackend, config: dict) -> None:
        self.config = config
        self._like = {"device": backend.device, "dtype": backend.dtype}

    def has_weight(self, module: str) -> bool:
        return module != "lm_head"

    def quantized(self, *_: object) -> None:
        """No weight is quantised."""

    def check_all_used(self) -> None:
        """It has only the tensors that were asked for."""

    def tensor(self, name: str, *shape: int, part: object = None) -> torch.Tensor:
        return torch.randn(shape, **self._like) / math.sqrt(shape[-1]) + (len(shape) == 1)


def runner(
    backend: TritonBackend, shape: Shape, *, max_len: int, num_blocks: int, max_num_seqs: int
) -> Runner:
    config = shape.config(tie_word_embeddings=True).to_dict()
    model = models.build(LayerLoader(RandomCheckpoint(backend, config), backend, Shard()))
    assignment = Assignment(
        model=Model(vocab_size=shape.vocab_size),
        block_size=BLOCK_SIZE,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_len,
    )
    backend.tune(self_check.workload_of([model], assignment))
    model.rotary.fill(max_len)
    return Runner(backend, model, Shard(), assignment, num_blocks=num_blocks)
