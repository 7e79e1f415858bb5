"""The OPT family."""

from functools import partial

from octavo_common.errors import FatalError
from octavo_common.families.family import Family, LinearShape


class OPTFamily(Family):
    """Learned position embeddings, and LayerNorm before or after each sublayer."""

    model = "opt:OPT"
    settings = frozenset({
        "_remove_final_layer_norm", "activation_function", "do_layer_norm_before", "enable_bias",
        "ffn_dim", "hidden_size", "layer_norm_elementwise_affine", "max_position_embeddings",
        "num_attention_heads", "num_hidden_layers", "word_embed_proj_dim",
    })  # fmt: skip
    layers_name = "model.decoder.layers"
    renames = ((r"^decoder\.", "model.decoder."),)

    @property
    def embedding_size(self) -> int:
        return int(self.config["word_embed_proj_dim"])

    def layer_linears(self, layer: int) -> dict[str, LinearShape]:
        width, inner = self.config["hidden_size"], self.config["ffn_dim"]
        shape = partial(LinearShape, bias=self.config["enable_bias"])
        attention = {f"self_attn.{k}_proj": shape(width, [width]) for k in ("q", "k", "v", "out")}
        return attention | {"fc1": shape(width, [inner]), "fc2": shape(inner, [width])}

    def outer_linears(self) -> dict[str, LinearShape]:
        width, embed_width = self.config["hidden_size"], self.config["word_embed_proj_dim"]
        if width == embed_width:
            return {}
        return {
            "model.decoder.project_in": LinearShape(embed_width, [width]),
            "model.decoder.project_out": LinearShape(width, [embed_width]),
        }

    def check(self) -> None:
        if self.config["do_layer_norm_before"] and self.config.get("_remove_final_layer_norm"):
            raise FatalError(
                "an OPT without its final norm (_remove_final_layer_norm) is not supported"
            )
