"""The GPT-2 family."""

from functools import partial

from torch import Tensor

from octavo_common.architectures import Config
from octavo_kernels.interface.cache import Attention, AttentionLayer, AttentionShape
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import ACTIVATIONS, Model


class GPT2(Model):
    """GPT-2: learned position embeddings, LayerNorm before each sublayer, and a plain MLP."""

    layers: list["_Layer"]

    def __init__(self, config: Config, loader: LayerLoader) -> None:
        width = config["n_embd"]
        heads = loader.shard.heads(config["n_head"], "heads")
        self.shape = AttentionShape(config["n_layer"], heads, heads, width // config["n_head"])
        self.embedding, self.head = loader.embedding_and_head(
            "transformer.wte", config["vocab_size"], width, tied=config["tie_word_embeddings"]
        )
        positions = loader.checkpoint.tensor("transformer.wpe.weight", config["n_positions"], width)
        self.position_embedding = loader.backend.table(positions)
        self.layers = [
            _Layer(config, loader, f"transformer.h.{index}", index)
            for index in range(config["n_layer"])
        ]
        self.final_norm = loader.norm(
            "transformer.ln_f", width, config["layer_norm_epsilon"], bias=True
        )

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        residual = self.embedding.lookup(token_ids)
        update = self.position_embedding.lookup(positions)
        for layer in self.layers:
            qkv = layer.qkv(layer.attention_norm(residual, update))
            update = layer.output(attention(layer.attention, qkv))
            update = layer.down(layer.up(layer.mlp_norm(residual, update)))
        return self.final_norm(residual, update)


class _Layer:
    """The sublayers of one decoder layer. `GPT2.forward` runs them."""

    def __init__(self, config: Config, loader: LayerLoader, name: str, index: int) -> None:
        width = config["n_embd"]
        inner = config["n_inner"] or 4 * width
        norm = partial(
            loader.norm,
            width=width,
            epsilon=config["layer_norm_epsilon"],
            bias=True,
            feeds_linear=True,
        )
        row_parallel = partial(loader.row_parallel, bias=True, transposed=True)

        scale = (width // config["n_head"]) ** -0.5 if config["scale_attn_weights"] else 1.0
        if config["scale_attn_by_inverse_layer_idx"]:
            scale /= index + 1
        self.attention = AttentionLayer(index, scale)
        self.attention_norm = norm(f"{name}.ln_1")
        qkv = loader.fused_column_parallel(
            f"{name}.attn.c_attn", [width] * 3, width, bias=True, transposed=True
        )
        self.qkv = loader.backend.fused_linear(qkv)
        self.output = row_parallel(f"{name}.attn.c_proj", width, width)
        self.mlp_norm = norm(f"{name}.ln_2")
        activation = ACTIVATIONS[config["activation_function"]]
        up = loader.column_parallel(f"{name}.mlp.c_fc", inner, width, bias=True, transposed=True)
        self.up = loader.backend.linear(up, activation)
        self.down = row_parallel(f"{name}.mlp.c_proj", width, inner)
