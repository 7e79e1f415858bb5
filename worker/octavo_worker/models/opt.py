"""OPT's model."""

import torch
from torch import Tensor

from octavo_kernels.interface.cache import AttentionLayer, Heads
from octavo_kernels.interface.graphs import Context, Inputs
from octavo_kernels.interface.layers import Linear, Norm
from octavo_worker.layers.attention import SelfAttention
from octavo_worker.layers.decoder import DecoderLayer
from octavo_worker.layers.mlp import load_mlp
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Model

_PREFIX = "model.decoder"
_UNUSED_POSITIONS = 2  # rows at the start of the position embedding
_EPSILON = 1e-5


class OPT(Model):
    """Learned position embeddings, and LayerNorm before or after each sublayer."""

    def __init__(self, loader: LayerLoader) -> None:
        super().__init__(loader)
        config, count = self.config, self.family.num_layers
        width, embed_width = config["hidden_size"], config["word_embed_proj_dim"]
        heads = loader.shard.heads(config["num_attention_heads"], "heads")
        self._heads = Heads(heads, heads, width // config["num_attention_heads"])
        self.embedding, self.head = loader.embedding_and_head(
            f"{_PREFIX}.embed_tokens", embed_width
        )
        rows = config["max_position_embeddings"] + _UNUSED_POSITIONS
        positions = loader.checkpoint.tensor(f"{_PREFIX}.embed_positions.weight", rows, width)
        self._position_embedding = loader.backend.table(positions[_UNUSED_POSITIONS:])

        def projection(name: str) -> Linear:
            """Maps between the embedding and hidden widths. The identity if they are equal."""
            if embed_width == width:
                return lambda x: x
            return loader.replicated(f"{_PREFIX}.{name}")

        self._project_in = projection("project_in")
        self._project_out = projection("project_out")
        self._add = loader.backend.op(Tensor.add_)
        self._is_pre_norm = config["do_layer_norm_before"]
        self.layers = [self._layer(f"{_PREFIX}.layers.{index}", index) for index in range(count)]
        if self._is_pre_norm:
            self.final_norm = self._norm(f"{_PREFIX}.final_layer_norm")

    def embed(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        residual = self._project_in(self.embedding.lookup(inputs.token_ids))
        return residual, self._position_embedding.lookup(inputs.positions)

    def forward(self, inputs: Inputs, context: Context) -> Tensor:
        if self._is_pre_norm:
            return self._project_out(super().forward(inputs, context))
        # Post-norm, as in OPT-350M: each norm's output replaces the residual stream.
        residual = self._add(*self.embed(inputs))
        for layer in self.layers:
            residual = layer.mixer_norm(residual, layer.mixer(residual, context))
            residual = layer.mlp_norm(residual, layer.mlp(residual))
        return self._project_out(residual)

    def _layer(self, name: str, index: int) -> DecoderLayer:
        loader = self.loader
        return DecoderLayer(
            self._norm(f"{name}.self_attn_layer_norm", self._is_pre_norm),
            SelfAttention(
                loader.fused_linear(f"{name}.self_attn.{kind}_proj" for kind in "qkv"),
                AttentionLayer(self.keep_keys(index, self._heads), self._heads.head_size**-0.5),
                loader.row_parallel(f"{name}.self_attn.out_proj"),
            ),
            self._norm(f"{name}.final_layer_norm", self._is_pre_norm),
            load_mlp(loader, [f"{name}.fc1"], f"{name}.fc2", self.config["activation_function"]),
        )

    def _norm(self, name: str, feeds_linear: bool = False) -> Norm:
        """A LayerNorm with no learned parameters gets a weight of 1 and a bias of 0."""
        width = self.config["hidden_size"]
        if self.config["layer_norm_elementwise_affine"]:
            return self.loader.layer_norm(name, width, _EPSILON, feeds_linear=feeds_linear)
        weight, bias = torch.ones(width), torch.zeros(width)
        return self.loader.backend.norm(weight, bias, _EPSILON, feeds_linear=feeds_linear)
