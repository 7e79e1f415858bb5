"""The Llama family."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from octavo_kernels.interface import Attention, AttentionLayer, AttentionShape
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import ACTIVATIONS, Config
from octavo_worker.models.rotary import rotary_table


class Llama:
    """Llama: RoPE, RMSNorm, grouped-query attention and a gated MLP.

    The keyword arguments serve its variants. `windows` is each layer's sliding window, with 0 for
    none. `qkv_bias` adds a bias to Q, K and V only. `head_norms` applies RMSNorm to each query and
    key head (QK-norm).
    """

    def __init__(
        self,
        config: Config,
        loader: LayerLoader,
        *,
        windows: Sequence[int] = (),
        qkv_bias: bool = False,
        head_norms: bool = False,
    ) -> None:
        width = config["hidden_size"]
        self.shape = AttentionShape(
            num_layers=config["num_hidden_layers"],
            num_heads=loader.shard.heads(config["num_attention_heads"], "heads"),
            num_kv_heads=loader.shard.heads(config["num_key_value_heads"], "KV heads"),
            head_size=config["head_dim"],
        )
        head_size = self.shape.head_size
        device = loader.backend.device
        self._config = config
        self._rotary = torch.empty(0, head_size, device=device)  # `set_max_len` fills it
        self.embedding, self.head = loader.embedding_and_head(
            "model.embed_tokens",
            config["vocab_size"],
            width,
            tied=config["tie_word_embeddings"],
        )
        self.layers = []
        for index in range(self.shape.num_layers):
            name = f"model.layers.{index}"
            norms = None
            if head_norms:
                weights = [
                    loader.checkpoint.tensor(f"{name}.self_attn.{k}_norm.weight", head_size)
                    for k in "qk"
                ]
                norms = torch.stack(weights).to(device, torch.float32)
            window = windows[index] if windows else 0
            attention = AttentionLayer(
                index, head_size**-0.5, self._rotary, window, norms, config["rms_norm_eps"]
            )
            self.layers.append(_Layer(config, loader, name, attention, qkv_bias))
        self.final_norm = loader.norm("model.norm", width, config["rms_norm_eps"], bias=False)

    def set_max_len(self, max_len: int) -> None:
        table = rotary_table(self._config, self.shape.head_size, max_len)
        self._rotary.data = table.to(self._rotary.device)  # in place, since every layer has it

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        residual = self.embedding.lookup(token_ids)
        update = None
        for layer in self.layers:
            qkv = layer.qkv(layer.attention_norm(residual, update))
            update = layer.output(attention(layer.attention, qkv))
            update = layer.down(layer.up(layer.mlp_norm(residual, update)))
        return self.final_norm(residual, update)


class _Layer:
    """The sublayers of one decoder layer. `Llama.forward` runs them."""

    def __init__(
        self,
        config: Config,
        loader: LayerLoader,
        name: str,
        attention: AttentionLayer,
        qkv_bias: bool,
    ) -> None:
        width = config["hidden_size"]
        inner = config["intermediate_size"]
        q_size = config["num_attention_heads"] * config["head_dim"]
        kv_size = config["num_key_value_heads"] * config["head_dim"]
        norm = partial(
            loader.norm, width=width, epsilon=config["rms_norm_eps"], bias=False, feeds_linear=True
        )

        self.attention = attention
        self.attention_norm = norm(f"{name}.input_layernorm")
        bias = config["attention_bias"]
        q, k, v = (
            loader.column_parallel(
                f"{name}.self_attn.{kind}_proj", outputs, width, bias=bias or qkv_bias
            )
            for kind, outputs in (("q", q_size), ("k", kv_size), ("v", kv_size))
        )
        self.qkv = loader.backend.fused_linear([q, k, v])
        self.output = loader.row_parallel(f"{name}.self_attn.o_proj", width, q_size, bias=bias)

        self.mlp_norm = norm(f"{name}.post_attention_layernorm")
        bias = config["mlp_bias"]
        up = loader.column_parallel(f"{name}.mlp.up_proj", inner, width, bias=bias)
        gate = loader.column_parallel(f"{name}.mlp.gate_proj", inner, width, bias=bias)
        self.up = loader.backend.linear(up, ACTIVATIONS[config["hidden_act"]], gate)
        self.down = loader.row_parallel(f"{name}.mlp.down_proj", width, inner, bias=bias)
