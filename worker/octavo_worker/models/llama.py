"""The Llama family."""

from torch import Tensor

from octavo_kernels.interface import Attention, AttentionShape, Backend, Norm, Projection
from octavo_worker.checkpoint import Checkpoint
from octavo_worker.models.base import Config, activation_named, embedding_and_head, fused
from octavo_worker.models.rotary import rotary_table


class Llama:
    def __init__(
        self, config: Config, checkpoint: Checkpoint, backend: Backend, max_len: int
    ) -> None:
        self.shape = AttentionShape(
            num_layers=config["num_hidden_layers"],
            num_heads=config["num_attention_heads"],
            num_kv_heads=config["num_key_value_heads"],
            head_size=config["head_dim"],
        )
        self.rotary = rotary_table(config, self.shape.head_size, max_len).to(backend.device)
        self.embedding, self.head = embedding_and_head(
            config, checkpoint, backend, "model.embed_tokens.weight", config["hidden_size"]
        )
        self.layers = [
            _Layer(config, checkpoint, backend, self.shape, f"model.layers.{index}")
            for index in range(self.shape.num_layers)
        ]
        self.final_norm = _norm(config, checkpoint, backend, "model.norm")

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        residual, update = self.embedding.lookup(token_ids), None
        scale = self.shape.head_size**-0.5
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(layer.attention_norm(residual, update))
            update = layer.output(attention(index, qkv, self.rotary, scale))
            update = layer.down(layer.up(layer.mlp_norm(residual, update)))
        return self.final_norm(residual, update)


class _Layer:
    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        backend: Backend,
        shape: AttentionShape,
        name: str,
    ) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        queries, keys = shape.num_heads * shape.head_size, shape.num_kv_heads * shape.head_size

        def attention(part: str, outputs: int, inputs: int) -> Projection:
            path = f"{name}.self_attn.{part}_proj"
            return checkpoint.projection(path, outputs, inputs, config["attention_bias"])

        def mlp(part: str, outputs: int, inputs: int) -> Projection:
            path = f"{name}.mlp.{part}_proj"
            return checkpoint.projection(path, outputs, inputs, config["mlp_bias"])

        self.attention_norm = _norm(config, checkpoint, backend, f"{name}.input_layernorm")
        sizes = {"q": queries, "k": keys, "v": keys}
        self.qkv = backend.linear(fused(*(attention(p, n, width) for p, n in sizes.items())))
        self.output = backend.linear(attention("o", width, queries))
        self.mlp_norm = _norm(config, checkpoint, backend, f"{name}.post_attention_layernorm")
        activation = activation_named(config["hidden_act"])
        self.up = backend.linear(mlp("up", inner, width), activation, mlp("gate", inner, width))
        self.down = backend.linear(mlp("down", width, inner))


def _norm(config: Config, checkpoint: Checkpoint, backend: Backend, name: str) -> Norm:
    weight = checkpoint.tensor(f"{name}.weight", config["hidden_size"])
    return backend.norm(weight, None, config["rms_norm_eps"])
