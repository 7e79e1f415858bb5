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
    head_size: int = 1  # ranks take whole heads of its outputs, and may have copies of one

    @property
    def outputs(self) -> int:
        return sum(self.sections)


class ExpertsShape(NamedTuple):
    """A mixture of experts, in which each expert is a gated MLP."""

    count: int  # type: ignore[assignment]
    inner: int
    top_k: int
    normalize: bool  # whether the softmax is over the chosen experts only
    bias: bool = False  # of the router, and of each of the experts' projections
    # Whether stacked experts are [inputs, outputs], with gate and up columns in turn.
    is_interleaved: bool = False


class Family(ABC):
    """What a family's config means: the settings that count, and each layer's weights and state."""

    model: ClassVar[str]  # its class in `octavo_worker.models`
    # The settings that it follows. Any other that transformers declares must have its default.
    settings: ClassVar[Set[str]]
    activations: ClassVar[Sequence[str]] = (
        "relu", "silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh",
    )  # fmt: skip
    layer_types: ClassVar[Sequence[str]] = ("full_attention", "sliding_attention")
    has_partial_rope = False  # whether it follows `partial_rotary_factor`
    layers_name: ClassVar[str]  # of the list of decoder layers, in a checkpoint
    # Patterns and replacements that turn a checkpoint's tensor names into the model's.
    renames: ClassVar[Sequence[tuple[str, str]]] = ()

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def model_type(cls, stated: Config) -> str:
        """The type that transformers reads a config.json as."""
        return str(stated["model_type"])

    @property
    def num_layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def embedding_size(self) -> int:
        return int(self.config["hidden_size"])

    @abstractmethod
    def layer_linears(self, layer: int) -> dict[str, LinearShape]:
        """A layer's linear modules by their names in it, except for experts and most routers."""

    def outer_linears(self) -> dict[str, LinearShape]:
        """The linear modules that are in no layer, by their full names, except for the head."""
        return {}

    def rope(self, layer: int) -> Config | None:
        """A layer's RoPE settings, if it has RoPE."""
        return None

    def head_size(self, layer: int) -> int:
        config = self.config
        return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])

    def is_unused(self, tensor: str) -> bool:
        """Whether a checkpoint may have the tensor, though the model has no use for it."""
        return False

    def cache_spec(self, layer: int) -> CacheSpec:
        """What a layer with attention keeps for each sequence."""
        return FullAttention()

    def check(self) -> None:  # noqa: B027
        """Raises FatalError if a setting that the family follows has an unsupported value."""

    def linears(self) -> dict[str, LinearShape]:
        """The linear modules by their full names. Adapters may change only these, and the head."""
        return self.outer_linears() | {
            f"{self.layers_name}.{layer}.{name}": shape
            for layer in range(self.num_layers)
            for name, shape in self.layer_linears(layer).items()
        }
