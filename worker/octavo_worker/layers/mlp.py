"""The feed-forward sublayer."""

from collections.abc import Iterable

from octavo_kernels.interface.layers import Activation, Linear
from octavo_worker.loading.layer_loader import LayerLoader

# The kernels' name for each activation's name in config.json.
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def load_mlp(loader: LayerLoader, widening: Iterable[str], down: str, activation: str) -> Linear:
    """`widening` names the modules that hold any gate and then the up projection."""
    return loader.summed_over_ranks(load_mlp_shard(loader, widening, down, activation))


def load_mlp_shard(
    loader: LayerLoader, widening: Iterable[str], down: str, activation: str
) -> Linear:
    """This rank's share of an MLP, whose output is still to be summed over the ranks."""
    *gate, up = loader.column_parallel(widening)
    widen = loader.backend.linear(up, ACTIVATIONS[activation], *gate)  # [tokens, inner]
    narrow = loader.row_shard(down)
    return lambda x: narrow(widen(x))
