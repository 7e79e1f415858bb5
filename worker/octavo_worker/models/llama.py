"""The Llama family."""

from functools import partial

from torch import Tensor

from octavo_kernels.interface import Attention, AttentionShape
from octavo_worker.models.base import Config, activation_named
from octavo_worker.models.parts import Parts, fused
from octavo_worker.models.rotary import rotary_table


class Llama:
    def __init__(self, config: Config, parts: Parts, max_len: int) -> None:
        width = config["hidden_size"]
        self.shape = AttentionShape(
            num_layers=config["num_hidden_layers"],
            num_heads=parts.shard.heads(config["num_attention_heads"], "heads"),
            num_kv_heads=parts.shard.heads(config["num_key_value_heads"], "KV heads"),
            head_size=config["head_dim"],
        )
        self.rotary = rotary_table(config, self.shape.head_size, max_len).to(parts.backend.device)
        self.embedding, self.head = parts.embedding_and_head(
            "model.embed_tokens.weight",
            config["vocab_size"],
            width,
            tied=config["tie_word_embeddings"],
        )
        self.layers = [
            _Layer(config, parts, f"model.layers.{index}") for index in range(self.shape.num_layers)
        ]
        self.final_norm = parts.norm("model.norm", width, config["rms_norm_eps"], bias=False)

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        residual, update = self.embedding.lookup(token_ids), None
        scale = self.shape.head_size**-0.5
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(layer.attention_norm(residual, update))
            update = layer.output(attention(index, qkv, self.rotary, scale))
            update = layer.down(layer.up(layer.mlp_norm(residual, update)))
        return self.final_norm(residual, update)


class _Layer:
    def __init__(self, config: Config, parts: Parts, name: str) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        queries = config["num_attention_heads"] * config["head_dim"]
        keys = config["num_key_value_heads"] * config["head_dim"]
        norm = partial(parts.norm, width=width, epsilon=config["rms_norm_eps"], bias=False)

        self.attention_norm = norm(f"{name}.input_layernorm")
        bias = config["attention_bias"]
        q, k, v = (
            parts.widening(f"{name}.self_attn.{kind}_proj", outputs, width, bias=bias)
            for kind, outputs in (("q", queries), ("k", keys), ("v", keys))
        )
        self.qkv = parts.backend.linear(fused(q, k, v))
        self.output = parts.narrowing(f"{name}.self_attn.o_proj", width, queries, bias=bias)

        self.mlp_norm = norm(f"{name}.post_attention_layernorm")
        bias = config["mlp_bias"]
        up = parts.widening(f"{name}.mlp.up_proj", inner, width, bias=bias)
        gate = parts.widening(f"{name}.mlp.gate_proj", inner, width, bias=bias)
        self.up = parts.backend.linear(up, activation_named(config["hidden_act"]), gate)
        self.down = parts.narrowing(f"{name}.mlp.down_proj", width, inner, bias=bias)
