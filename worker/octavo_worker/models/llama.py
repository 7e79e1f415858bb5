"""The Llama family, which most others are variations of."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_common import architectures
from octavo_common.architectures import Config
from octavo_common.cache_specs import FullAttention, SlidingWindow
from octavo_common.positions import PositionPolicy
from octavo_kernels.interface.cache import Attention, AttentionLayer, AttentionShape
from octavo_kernels.interface.layers import Activation, Linear, Norm, Projection
from octavo_worker.layers.rotary import RotaryTables
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import ACTIVATIONS, Model


class Layer(NamedTuple):
    """The sublayers of one decoder layer, in the order that `Llama.forward` runs them."""

    attention_norm: Norm
    qkv: Linear
    attention: AttentionLayer
    output: Linear
    mlp_norm: Norm
    mlp: Linear


class Llama(Model):
    """Llama: RoPE, RMSNorm, grouped-query attention and a gated MLP.

    Another family overrides the methods from `window` on, wherever it differs.
    """

    layers: list[Layer]
    has_qk_norm = False  # whether each query and key head has an RMSNorm

    def __init__(self, config: Config, loader: LayerLoader) -> None:
        self.config = config
        self.loader = loader
        self.width: int = config["hidden_size"]
        self.shape = AttentionShape(
            num_layers=config["num_hidden_layers"],
            num_heads=loader.shard.heads(config["num_attention_heads"], "heads"),
            num_kv_heads=loader.shard.heads(config["num_key_value_heads"], "KV heads"),
            head_size=architectures.head_size(config),
        )
        self.q_size: int = config["num_attention_heads"] * self.shape.head_size
        self.kv_size: int = config["num_key_value_heads"] * self.shape.head_size
        self.windows = [self.window(index) for index in range(self.shape.num_layers)]
        self.cache_specs = [SlidingWindow(w) if w else FullAttention() for w in self.windows]
        self.positions = PositionPolicy.of(config)
        self._rotary = RotaryTables(config, loader.backend.device)
        self._embedding_scale = self.embedding_scale()
        self.embedding, self.head = loader.embedding_and_head(
            "model.embed_tokens",
            config["vocab_size"],
            self.width,
            tied=config["tie_word_embeddings"],
        )
        self.layers = [self.layer(f"model.layers.{i}", i) for i in range(self.shape.num_layers)]
        self.final_norm = self.norm("model.norm")

    def set_max_len(self, max_len: int) -> None:
        self._rotary.fill(max_len)

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        residual = self.embedding.lookup(token_ids)
        if self._embedding_scale != 1:
            self.loader.backend.call(partial(_scale, residual.detach(), self._embedding_scale))
        update = None
        for layer in self.layers:
            qkv = layer.qkv(layer.attention_norm(residual, update))
            update = layer.output(attention(layer.attention, qkv))
            update = layer.mlp(layer.mlp_norm(residual, update))
        return self.final_norm(residual, update)

    def window(self, index: int) -> int:
        """A layer's sliding window, or 0 for full attention."""
        return 0

    def rope(self, index: int) -> Config:
        """A layer's RoPE settings."""
        return dict(self.config["rope_parameters"])

    def embedding_scale(self) -> float:
        return 1

    def attention_scale(self) -> float:
        return float(self.shape.head_size**-0.5)

    def activation(self) -> Activation:
        return ACTIVATIONS[self.config["hidden_act"]]

    def has_bias(self, kind: str) -> bool:
        """Whether the projections of a kind have biases: qkv, output or mlp."""
        return bool(self.config["mlp_bias" if kind == "mlp" else "attention_bias"])

    def norm_weight(self, name: str, size: int) -> Tensor:
        return self.loader.checkpoint.tensor(f"{name}.weight", size).float()

    def norm_epsilon(self) -> float:
        return float(self.config["rms_norm_eps"])

    def norm(self, name: str, feeds_linear: bool = False) -> Norm:
        weight = self.norm_weight(name, self.width)
        epsilon = self.norm_epsilon()
        return self.loader.backend.norm(weight, None, epsilon, feeds_linear=feeds_linear)

    def layer(self, name: str, index: int, mlp_norm: str = "post_attention_layernorm") -> Layer:
        return Layer(
            self.norm(f"{name}.input_layernorm", feeds_linear=True),
            self.loader.backend.fused_linear(self.qkv(f"{name}.self_attn")),
            self.attention(f"{name}.self_attn", index),
            self.loader.row_parallel(
                f"{name}.self_attn.o_proj", self.width, self.q_size, bias=self.has_bias("output")
            ),
            self.norm(f"{name}.{mlp_norm}", feeds_linear=True),
            self.mlp(f"{name}.mlp", index),
        )

    def qkv(self, name: str) -> list[Projection]:
        read = partial(self.loader.column_parallel, inputs=self.width, bias=self.has_bias("qkv"))
        sizes = {"q": self.q_size, "k": self.kv_size, "v": self.kv_size}
        return [read(f"{name}.{kind}_proj", outputs) for kind, outputs in sizes.items()]

    def attention(self, name: str, index: int) -> AttentionLayer:
        norms = None
        if self.has_qk_norm:
            weights = [self.norm_weight(f"{name}.{k}_norm", self.shape.head_size) for k in "qk"]
            norms = torch.stack(weights).to(self.loader.backend.device)
        rotary = self._rotary.table(self.rope(index))
        return AttentionLayer(
            index, self.attention_scale(), rotary, self.windows[index], norms, self.norm_epsilon()
        )

    def gate_and_up(self, name: str, inner: int) -> list[Projection]:
        read = partial(self.loader.column_parallel, inputs=self.width, bias=self.has_bias("mlp"))
        return [read(f"{name}.gate_proj", inner), read(f"{name}.up_proj", inner)]

    def mlp(self, name: str, index: int) -> Linear:
        inner = self.config["intermediate_size"]
        gate, up = self.gate_and_up(name, inner)
        widen = self.loader.backend.linear(up, self.activation(), gate)
        down = self.loader.row_parallel(
            f"{name}.down_proj", self.width, inner, bias=self.has_bias("mlp")
        )
        return lambda x: down(widen(x))

    def experts(self, name: str, inner: int, *, normalize: bool) -> Linear:
        """What `mlp` gives in a mixture of experts."""
        count = self.config["num_local_experts"]
        top_k = self.config["num_experts_per_tok"]
        return self.loader.experts(
            name, count, self.width, inner, self.activation(), top_k=top_k, normalize=normalize
        )


def window_by_layer_type(config: Config, index: int) -> int:
    """`Llama.window`, for a family whose config lists the kind of each layer."""
    is_sliding = config["layer_types"][index] == "sliding_attention"
    return (config["sliding_window"] or 0) if is_sliding else 0


def _scale(x: Tensor, factor: float, rows: slice) -> None:
    x[rows] *= factor
