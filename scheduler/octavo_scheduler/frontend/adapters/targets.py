"""The linear modules of a model that an adapter may change.

The scheduler has no model, so it knows them from the config. A test compares them with a worker's.
"""

from octavo_common import architectures
from octavo_common.architectures import Config

Shapes = dict[str, tuple[int, int]]  # (outputs, inputs), by name


def targets_of(config: Config) -> Shapes:
    """Those of attention and of dense MLPs, but no embedding, head, router or expert."""
    kind = config["model_type"]
    prefix = {"gpt2": "transformer.h", "opt": "model.decoder.layers"}.get(kind, "model.layers")
    count = config["n_layer" if kind == "gpt2" else "num_hidden_layers"]
    layer = {"gpt2": _gpt2, "opt": _opt}.get(kind, _llama)
    return {
        f"{prefix}.{index}.{name}": shape
        for index in range(count)
        for name, shape in layer(config).items()
        if not (name.startswith("mlp.") and architectures.has_experts(config, index))
    }


def _llama(config: Config) -> Shapes:
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    q_size = config["num_attention_heads"] * architectures.head_size(config)
    kv_size = config["num_key_value_heads"] * architectures.head_size(config)
    if config["model_type"] == "phi3":
        outputs = {"self_attn.qkv_proj": q_size + 2 * kv_size, "mlp.gate_up_proj": 2 * inner}
    else:
        outputs = {"self_attn.q_proj": q_size, "mlp.gate_proj": inner, "mlp.up_proj": inner}
        outputs |= {"self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
    shapes = {name: (size, width) for name, size in outputs.items()}
    return shapes | {"self_attn.o_proj": (width, q_size), "mlp.down_proj": (width, inner)}


def _gpt2(config: Config) -> Shapes:
    width = config["n_embd"]
    inner = config["n_inner"] or 4 * width
    attention = {"attn.c_attn": (3 * width, width), "attn.c_proj": (width, width)}
    return attention | {"mlp.c_fc": (inner, width), "mlp.c_proj": (width, inner)}


def _opt(config: Config) -> Shapes:
    width = config["hidden_size"]
    attention = {f"self_attn.{kind}_proj": (width, width) for kind in ("q", "k", "v", "out")}
    return attention | {"fc1": (config["ffn_dim"], width), "fc2": (width, config["ffn_dim"])}
