"""The record of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from typing import Any, ClassVar, NamedTuple

from octavo_common.cache_specs import CacheSpec, FullAttention

Config = Mapping[str, Any]  # config.json, with transformers' defaults filled in


class LinearShape(NamedTuple):
    """A linear module of a decoder layer, as the checkpoint stores it."""

    inputs: int
    sections: Sequence[int]  # its outputs. A module that fuses Q, K and V, say, has three sections
    bias: bool = False
    transposed: bool = False  # whether an unquantised weight is stored as [inputs, outputs]

    @property
    def outputs(self) -> int:
        return sum(self.sections)


class ExpertsShape(NamedTuple):
    """A mixture of experts, in which each expert is a gated MLP."""

    count: int  # type: ignore[assignment]
    inner: int
    top_k: int
    normalize: bool  # whether the softmax is over the chosen experts only


class Gguf(NamedTuple):
    """How a GGUF file stores the family. GGUF's name for the architecture is the `model_type`."""

    modules: Mapping[str, str]  # transformers' name for each module. {} stands for the layer
    sizes: Mapping[str, str]  # the header's key for each of these settings of config.json
    floats: Mapping[str, str]  # the same, for settings that are floats
    interleaves_rope: bool = False  # whether queries and keys have RoPE's pairs side by side
    windowed_type: str | None = None  # the `model_type` of a file that has a sliding window


class Family(ABC):
    """What a family's config means: the settings that count, and each layer's weights and state."""

    model: ClassVar[str]  # its class in `octavo_worker.models`
    # The settings that it follows. Any other that transformers declares must have its default.
    settings: ClassVar[Set[str]]
    activations: ClassVar[Sequence[str]] = (
        "relu", "silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh",
    )  # fmt: skip
    has_partial_rope = False  # whether it follows `partial_rotary_factor`
    layers_name: ClassVar[str]  # of the list of decoder layers, in a checkpoint
    # Patterns and replacements that turn a checkpoint's tensor names into the model's.
    renames: ClassVar[Sequence[tuple[str, str]]] = ()
    gguf: ClassVar[Gguf]  # a subclass does not inherit it

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def model_type(cls, stated: Config) -> str:
        """The type that transformers reads a config.json as."""
        return str(stated["model_type"])

    @property
    def num_layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @abstractmethod
    def layer_linears(self, layer: int) -> dict[str, LinearShape]:
        """A layer's linear modules by their names within it, except for routers and experts."""

    def cache_spec(self, layer: int) -> CacheSpec:
        """The state that a layer keeps for each sequence."""
        return FullAttention()

    def check(self) -> None:  # noqa: B027
        """Raises FatalError if a setting that the family follows has an unsupported value."""

    def linears(self) -> dict[str, LinearShape]:
        """Every layer's linear modules, by their full names. Adapters may change only these."""
        return {
            f"{self.layers_name}.{layer}.{name}": shape
            for layer in range(self.num_layers)
            for name, shape in self.layer_linears(layer).items()
        }


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])
