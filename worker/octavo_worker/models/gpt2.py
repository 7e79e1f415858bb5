"""GPT-2's model."""

from functools import partial

from torch import Tensor

from octavo_kernels.interface.cache import AttentionLayer, Heads
from octavo_kernels.interface.graphs import Inputs
from octavo_worker.layers.attention import SelfAttention
from octavo_worker.layers.decoder import DecoderLayer
from octavo_worker.layers.mlp import load_mlp
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Model


class GPT2(Model):
    """Learned position embeddings, LayerNorm before each sublayer, and an MLP with no gate."""

    def __init__(self, loader: LayerLoader) -> None:
        super().__init__(loader)
        config, count = self.config, self.family.num_layers
        width = config["n_embd"]
        heads = loader.shard.heads(config["n_head"], "heads")
        self._heads = Heads(heads, heads, width // config["n_head"])
        self.embedding, self.head = loader.embedding_and_head("transformer.wte", width)
        positions = loader.checkpoint.tensor("transformer.wpe.weight", config["n_positions"], width)
        self._position_embedding = loader.backend.table(positions)
        self._norm = partial(loader.layer_norm, width=width, epsilon=config["layer_norm_epsilon"])
        self.layers = [self._layer(f"transformer.h.{index}", index) for index in range(count)]
        self.final_norm = self._norm("transformer.ln_f")

    def embed(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        residual = self.embedding.lookup(inputs.token_ids)
        return residual, self._position_embedding.lookup(inputs.positions)

    def _layer(self, name: str, index: int) -> DecoderLayer:
        config, loader = self.config, self.loader
        scale = self._heads.head_size**-0.5 if config["scale_attn_weights"] else 1.0
        if config["scale_attn_by_inverse_layer_idx"]:
            scale /= index + 1
        return DecoderLayer(
            self._norm(f"{name}.ln_1", feeds_linear=True),
            SelfAttention(
                loader.fused_linear([f"{name}.attn.c_attn"]),
                AttentionLayer(self.keep_keys(index, self._heads), scale),
                loader.row_parallel(f"{name}.attn.c_proj"),
            ),
            self._norm(f"{name}.ln_2", feeds_linear=True),
            load_mlp(
                loader, [f"{name}.mlp.c_fc"], f"{name}.mlp.c_proj", config["activation_function"]
            ),
        )
