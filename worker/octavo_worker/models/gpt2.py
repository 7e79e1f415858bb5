"""The GPT-2 family."""

from torch import Tensor

from octavo_kernels.interface import Attention, AttentionShape, Backend, Norm, Projection
from octavo_worker.checkpoint import Checkpoint
from octavo_worker.models.base import Config, activation_named, embedding_and_head


class GPT2:
    def __init__(
        self, config: Config, checkpoint: Checkpoint, backend: Backend, max_len: int
    ) -> None:
        width, heads = config["n_embd"], config["n_head"]
        self.shape = AttentionShape(config["n_layer"], heads, heads, head_size=width // heads)
        # The original checkpoints have no prefix; those that transformers saves do.
        root = "transformer." if "transformer.wpe.weight" in checkpoint else ""
        self.embedding, self.head = embedding_and_head(
            config, checkpoint, backend, f"{root}wte.weight", width
        )
        positions = checkpoint.tensor(f"{root}wpe.weight", config["n_positions"], width)
        self.position_embedding = backend.table(positions[:max_len])
        self.layers = [
            _Layer(config, checkpoint, backend, f"{root}h.{index}", index)
            for index in range(self.shape.num_layers)
        ]
        self.final_norm = _norm(config, checkpoint, backend, f"{root}ln_f")

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        residual = self.embedding.lookup(token_ids)
        update = self.position_embedding.lookup(positions)
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(layer.attention_norm(residual, update))
            update = layer.output(attention(index, qkv, None, layer.scale))
            update = layer.down(layer.up(layer.mlp_norm(residual, update)))
        return self.final_norm(residual, update)


class _Layer:
    def __init__(
        self, config: Config, checkpoint: Checkpoint, backend: Backend, name: str, index: int
    ) -> None:
        width = config["n_embd"]
        inner = config["n_inner"] or 4 * width

        def projection(part: str, outputs: int, inputs: int) -> Projection:
            weight = checkpoint.tensor(
                f"{name}.{part}.weight", inputs, outputs
            )  # stored transposed
            return Projection(weight.T, checkpoint.tensor(f"{name}.{part}.bias", outputs))

        self.scale = (width // config["n_head"]) ** -0.5 if config["scale_attn_weights"] else 1.0
        if config["scale_attn_by_inverse_layer_idx"]:
            self.scale /= index + 1
        self.attention_norm = _norm(config, checkpoint, backend, f"{name}.ln_1")
        self.qkv = backend.linear(projection("attn.c_attn", 3 * width, width))
        self.output = backend.linear(projection("attn.c_proj", width, width))
        self.mlp_norm = _norm(config, checkpoint, backend, f"{name}.ln_2")
        activation = activation_named(config["activation_function"])
        self.up = backend.linear(projection("mlp.c_fc", inner, width), activation)
        self.down = backend.linear(projection("mlp.c_proj", width, inner))


def _norm(config: Config, checkpoint: Checkpoint, backend: Backend, name: str) -> Norm:
    weight, bias = (checkpoint.tensor(f"{name}.{p}", config["n_embd"]) for p in ("weight", "bias"))
    return backend.norm(weight, bias, config["layer_norm_epsilon"])
