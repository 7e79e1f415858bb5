"""The OPT family."""

from functools import partial

import torch
from torch import Tensor

from octavo_common.errors import FatalError
from octavo_kernels.interface import (
    Attention,
    AttentionLayer,
    AttentionShape,
    Linear,
    Norm,
    Projection,
)
from octavo_worker.loading.layer_loader import LayerLoader, fused
from octavo_worker.models.base import Config, activation_named

_FIRST_POSITION = 2  # its table of positions starts with two unused rows


class OPT:
    def __init__(self, config: Config, loader: LayerLoader, max_len: int) -> None:
        width, embedded = config["hidden_size"], config["word_embed_proj_dim"]
        all_heads = config["num_attention_heads"]
        heads = loader.shard.heads(all_heads, "heads")
        self.shape = AttentionShape(config["num_hidden_layers"], heads, heads, width // all_heads)
        root = (
            "model.decoder"
            if "model.decoder.embed_positions.weight" in loader.checkpoint
            else "decoder"
        )
        self.embedding, self.head = loader.embedding_and_head(
            f"{root}.embed_tokens.weight",
            config["vocab_size"],
            embedded,
            tied=config["tie_word_embeddings"],
        )
        rows = config["max_position_embeddings"] + _FIRST_POSITION
        positions = loader.checkpoint.tensor(f"{root}.embed_positions.weight", rows, width)
        self.position_embedding = loader.backend.table(positions[_FIRST_POSITION:][:max_len])

        def resizing(name: str, outputs: int, inputs: int) -> Linear:
            if embedded == width:
                return lambda x: x
            weight = loader.checkpoint.tensor(f"{root}.{name}.weight", outputs, inputs)
            return loader.backend.linear(Projection(weight))

        self.project_in = resizing("project_in", width, embedded)
        self.project_out = resizing("project_out", embedded, width)
        self.layers = [
            _Layer(config, loader, f"{root}.layers.{index}", index)
            for index in range(self.shape.num_layers)
        ]
        self.norms_come_first = config["do_layer_norm_before"]
        if self.norms_come_first:
            if config["_remove_final_layer_norm"]:
                raise FatalError(
                    "an OPT without its final norm (_remove_final_layer_norm) is not supported"
                )
            self.final_norm = _norm(config, loader, f"{root}.final_layer_norm")
        self._backend = loader.backend

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        residual = self.project_in(self.embedding.lookup(token_ids))
        update = self.position_embedding.lookup(positions)
        if self.norms_come_first:
            for layer in self.layers:
                update = layer.attend(layer.attention_norm(residual, update), attention)
                update = layer.down(layer.up(layer.mlp_norm(residual, update)))
            return self.project_out(self.final_norm(residual, update))
        # OPT-350M norms the stream itself, after each addition.
        self._backend.call(partial(_add, residual.detach(), update.detach()))
        for layer in self.layers:
            residual = layer.attention_norm(residual, layer.attend(residual, attention))
            residual = layer.mlp_norm(residual, layer.down(layer.up(residual)))
        return self.project_out(residual)


class _Layer:
    def __init__(self, config: Config, loader: LayerLoader, name: str, index: int) -> None:
        width, inner, bias = config["hidden_size"], config["ffn_dim"], config["enable_bias"]
        self.attention = AttentionLayer(index, (width // config["num_attention_heads"]) ** -0.5)
        self.attention_norm = _norm(config, loader, f"{name}.self_attn_layer_norm")
        qkv = (
            loader.column_parallel(f"{name}.self_attn.{kind}_proj", width, width, bias=bias)
            for kind in "qkv"
        )
        self.qkv = loader.backend.linear(fused(*qkv))
        self.output = loader.row_parallel(f"{name}.self_attn.out_proj", width, width, bias=bias)
        self.mlp_norm = _norm(config, loader, f"{name}.final_layer_norm")
        up = loader.column_parallel(f"{name}.fc1", inner, width, bias=bias)
        self.up = loader.backend.linear(up, activation_named(config["activation_function"]))
        self.down = loader.row_parallel(f"{name}.fc2", width, inner, bias=bias)

    def attend(self, x: Tensor, attention: Attention) -> Tensor:
        return self.output(attention(self.attention, self.qkv(x)))


def _norm(config: Config, loader: LayerLoader, name: str) -> Norm:
    width, epsilon = config["hidden_size"], 1e-5
    if config["layer_norm_elementwise_affine"]:
        return loader.norm(name, width, epsilon, bias=True)
    return loader.backend.norm(torch.ones(width), torch.zeros(width), epsilon)


def _add(target: Tensor, update: Tensor) -> None:
    target += update
