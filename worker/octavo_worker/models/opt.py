"""The OPT family."""

from functools import partial

import torch
from torch import Tensor

from octavo_common.architectures import Config
from octavo_kernels.interface.cache import Attention, AttentionLayer, AttentionShape
from octavo_kernels.interface.layers import Linear, Norm
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import ACTIVATIONS, Model

_POSITION_OFFSET = 2  # OPT's position embedding starts with two unused rows


class OPT(Model):
    """OPT: learned position embeddings, and LayerNorm before or after each sublayer."""

    layers: list["_Layer"]

    def __init__(self, config: Config, loader: LayerLoader) -> None:
        width = config["hidden_size"]
        embed_width = config["word_embed_proj_dim"]
        total_heads = config["num_attention_heads"]
        heads = loader.shard.heads(total_heads, "heads")
        self.shape = AttentionShape(config["num_hidden_layers"], heads, heads, width // total_heads)
        prefix = "model.decoder"
        self.embedding, self.head = loader.embedding_and_head(
            f"{prefix}.embed_tokens",
            config["vocab_size"],
            embed_width,
            tied=config["tie_word_embeddings"],
        )
        rows = config["max_position_embeddings"] + _POSITION_OFFSET
        positions = loader.checkpoint.tensor(f"{prefix}.embed_positions.weight", rows, width)
        self.position_embedding = loader.backend.table(positions[_POSITION_OFFSET:])

        def projection(name: str, outputs: int, inputs: int) -> Linear:
            """Maps between the embedding and hidden widths. The identity if they are equal."""
            if embed_width == width:
                return lambda x: x
            return loader.replicated(f"{prefix}.{name}", outputs, inputs)

        self.project_in = projection("project_in", width, embed_width)
        self.project_out = projection("project_out", embed_width, width)
        self.layers = [
            _Layer(config, loader, f"{prefix}.layers.{index}", index)
            for index in range(self.shape.num_layers)
        ]
        self.pre_norm = config["do_layer_norm_before"]
        if self.pre_norm:
            self.final_norm = _norm(config, loader, f"{prefix}.final_layer_norm")
        self._backend = loader.backend

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        residual = self.project_in(self.embedding.lookup(token_ids))
        update = self.position_embedding.lookup(positions)
        if self.pre_norm:
            for layer in self.layers:
                update = layer.attend(layer.attention_norm(residual, update), attention)
                update = layer.down(layer.up(layer.mlp_norm(residual, update)))
            return self.project_out(self.final_norm(residual, update))
        # Post-norm, as in OPT-350M: each norm's output replaces the residual stream.
        self._backend.call(partial(_add, residual.detach(), update.detach()))
        for layer in self.layers:
            residual = layer.attention_norm(residual, layer.attend(residual, attention))
            residual = layer.mlp_norm(residual, layer.down(layer.up(residual)))
        return self.project_out(residual)


class _Layer:
    """The sublayers of one decoder layer. `OPT.forward` runs them."""

    def __init__(self, config: Config, loader: LayerLoader, name: str, index: int) -> None:
        width = config["hidden_size"]
        inner = config["ffn_dim"]
        bias = config["enable_bias"]
        self.attention = AttentionLayer(index, (width // config["num_attention_heads"]) ** -0.5)
        norm = partial(_norm, config, loader, feeds_linear=config["do_layer_norm_before"])
        self.attention_norm = norm(f"{name}.self_attn_layer_norm")
        qkv = (
            loader.column_parallel(f"{name}.self_attn.{kind}_proj", width, width, bias=bias)
            for kind in "qkv"
        )
        self.qkv = loader.backend.fused_linear(list(qkv))
        self.output = loader.row_parallel(f"{name}.self_attn.out_proj", width, width, bias=bias)
        self.mlp_norm = norm(f"{name}.final_layer_norm")
        up = loader.column_parallel(f"{name}.fc1", inner, width, bias=bias)
        self.up = loader.backend.linear(up, ACTIVATIONS[config["activation_function"]])
        self.down = loader.row_parallel(f"{name}.fc2", width, inner, bias=bias)

    def attend(self, x: Tensor, attention: Attention) -> Tensor:
        return self.output(attention(self.attention, self.qkv(x)))


def _norm(config: Config, loader: LayerLoader, name: str, feeds_linear: bool = False) -> Norm:
    """Builds a LayerNorm. One with no learned parameters gets a weight of 1 and a bias of 0."""
    width = config["hidden_size"]
    epsilon = 1e-5
    if config["layer_norm_elementwise_affine"]:
        return loader.norm(name, width, epsilon, bias=True, feeds_linear=feeds_linear)
    return loader.backend.norm(
        torch.ones(width), torch.zeros(width), epsilon, feeds_linear=feeds_linear
    )


def _add(target: Tensor, update: Tensor, rows: slice) -> None:
    target[rows] += update[rows]
