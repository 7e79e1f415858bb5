"""The GPT-2 family."""

from functools import partial

from octavo_common.families.family import Family, LinearShape


class GPT2Family(Family):
    """Learned position embeddings, LayerNorm before each sublayer, and an MLP with no gate."""

    model = "gpt2:GPT2"
    settings = frozenset({
        "activation_function", "layer_norm_epsilon", "n_embd", "n_head", "n_inner", "n_layer",
        "n_positions", "scale_attn_by_inverse_layer_idx", "scale_attn_weights",
    })  # fmt: skip
    layers_name = "transformer.h"
    renames = ((r"^(wte|wpe|h|ln_f)\.", r"transformer.\1."),)

    @property
    def num_layers(self) -> int:
        return int(self.config["n_layer"])

    @property
    def embedding_size(self) -> int:
        return int(self.config["n_embd"])

    def layer_linears(self, layer: int) -> dict[str, LinearShape]:
        width = self.config["n_embd"]
        inner = self.config["n_inner"] or 4 * width
        shape = partial(LinearShape, bias=True, transposed=True)
        return {
            "attn.c_attn": shape(width, [width] * 3),
            "attn.c_proj": shape(width, [width]),
            "mlp.c_fc": shape(width, [inner]),
            "mlp.c_proj": shape(inner, [width]),
        }
