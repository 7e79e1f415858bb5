"""Families that differ from Llama in only a few settings."""

from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Config
from octavo_worker.models.llama import Llama


def mistral(config: Config, loader: LayerLoader) -> Llama:
    """Llama with no biases, and an optional sliding window in every layer."""
    windows = [config["sliding_window"] or 0] * config["num_hidden_layers"]
    return Llama({**config, "attention_bias": False, "mlp_bias": False}, loader, windows=windows)


def qwen2(config: Config, loader: LayerLoader) -> Llama:
    """Llama with a bias on Q, K and V, and optional sliding windows."""
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    settings = {"head_dim": head_size, "attention_bias": False, "mlp_bias": False}
    return Llama({**config, **settings}, loader, windows=_windows(config), qkv_bias=True)


def qwen3(config: Config, loader: LayerLoader) -> Llama:
    """Llama with QK-norm, and optional sliding windows."""
    settings = {**config, "mlp_bias": False}
    return Llama(settings, loader, windows=_windows(config), head_norms=True)


def _windows(config: Config) -> list[int]:
    """Returns each layer's sliding window, or 0 for full attention."""
    window = config["sliding_window"] or 0
    return [window if kind == "sliding_attention" else 0 for kind in config["layer_types"]]
