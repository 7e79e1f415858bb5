"""Gemma 4's text model."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from octavo_common.families.gemma import Gemma4Family
from octavo_kernels.interface.cache import AttentionLayer, Heads
from octavo_kernels.interface.graphs import Context, Inputs
from octavo_kernels.interface.layers import Linear
from octavo_worker.layers.mlp import ACTIVATIONS
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.gemma import Gemma3

_Step = Callable[[Tensor, Tensor], Tensor]


class Gemma4(Gemma3):
    """Gemma 3 with shared keys, optional experts and per-layer inputs, and capped logits."""

    family: Gemma4Family

    def __init__(self, loader: LayerLoader) -> None:
        super().__init__(loader)
        backend = loader.backend
        self._add = backend.pointwise()
        self._per_layer_inputs = self.family.per_layer_width and self._load_per_layer_inputs()
        self._ends = [self._end(f"model.layers.{i}", i) for i in range(len(self.layers))]
        if cap := self.config["final_logit_softcapping"]:  # the final norm divides by the cap
            head, capped = self.head, backend.pointwise("tanh", cap)
            self.head = lambda x: capped(head(x))

    def forward(self, inputs: Inputs, context: Context) -> Tensor:
        residual, _ = self.embed(inputs)
        extras = residual
        if self._per_layer_inputs:
            extras = self._per_layer_inputs(inputs.token_ids, residual)
        for layer, end in zip(self.layers, self._ends, strict=True):
            update = layer.mixer(layer.mixer_norm(residual, None), context)
            end(residual, layer.mlp(layer.mlp_norm(residual, update)), extras)
        return self.final_norm(residual, None)

    def keep_keys(self, layer: int, heads: Heads) -> int:
        source = self.family.kv_source(layer)
        return super().keep_keys(layer, heads) if source == layer else source

    def qkv(self, name: str, index: int) -> Linear:
        return self.loader.fused_linear(f"{name}.{k}_proj" for k in self.family.projections(index))

    def attention(self, name: str, index: int) -> AttentionLayer:
        kinds = self.family.projections(index)
        return replace(super().attention(name, index), projections=kinds, normalizes_values=True)

    def head_norms(self, name: str, index: int, kinds: str = "qk") -> Tensor:
        return super().head_norms(name, index, (self.family.projections(index) + "q")[:2])

    def mlp(self, layer: str, index: int) -> Linear:
        return self.loader.summed_over_ranks(self.dense_mlp(f"{layer}.mlp"))

    def norm_weight(self, name: str, size: int) -> Tensor:
        divisor: float = (name == "model.norm" and self.config["final_logit_softcapping"]) or 1
        return self.loader.checkpoint.tensor(f"{name}.weight", size).float() / divisor

    def attention_scale(self, head_size: int) -> float:
        return 1.0

    def _end(self, name: str, index: int) -> Callable[[Tensor, Tensor, Tensor], None]:
        """What follows a layer's MLP. It takes the residual, the MLP's output and any extras."""
        add_experts = self._experts_beside_mlp(name, index)
        norm = self.norm(f"{name}.post_feedforward_layernorm")
        per_layer = self.family.per_layer_width and self._per_layer_update(name, index)
        scalar = float(self.loader.checkpoint.tensor(f"{name}.layer_scalar", 1))
        add_and_scale = self.loader.backend.pointwise(scale=scalar)

        def end(residual: Tensor, update: Tensor, extras: Tensor) -> None:
            update = norm(add_experts(residual, update) if add_experts else update, None)
            if per_layer:
                update = per_layer(self._add(update, addend=residual), extras)
            add_and_scale(update, addend=residual)

        return end

    def _experts_beside_mlp(self, name: str, index: int) -> _Step | None:
        if not (shape := self.family.experts(index)):
            return None
        loader, width = self.loader, self.width
        weight = loader.checkpoint.tensor(f"{name}.router.scale", width).float() * width**-0.5
        router_norm = loader.backend.norm(weight, None, self.norm_epsilon(), feeds_linear=True)
        router = loader.router(f"{name}.router.proj", width, shape.count)
        scales = loader.checkpoint.tensor(f"{name}.router.per_expert_scale", shape.count).float()
        mixture = loader.summed_over_ranks(
            loader.experts(f"{name}.experts", width, shape, ACTIVATIONS[self.activation], scales)
        )
        before = self.norm(f"{name}.pre_feedforward_layernorm_2", feeds_linear=True)
        after_mlp, after = (self.norm(f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2))

        def add(residual: Tensor, of_mlp: Tensor) -> Tensor:
            mixed = mixture(before(residual, None), router(router_norm(residual, None)))
            return self._add(after(mixed, None), addend=after_mlp(of_mlp, None))

        return add

    def _load_per_layer_inputs(self) -> _Step:
        """From token ids and embeddings, to [tokens, layers * per-layer width].

        The constant factors are folded into the norm's weight and epsilon, and into one sum's
        scale.
        """
        loader, size, count = self.loader, self.family.per_layer_width, len(self.layers)
        rows = self.config["vocab_size_per_layer_input"]
        table = loader.embedding("model.embed_tokens_per_layer", rows, count * size)
        project = loader.replicated("model.per_layer_model_projection")
        weight = self.norm_weight("model.per_layer_projection_norm", size) * size**-0.5
        norm = loader.backend.section_norm([weight] * count, self.norm_epsilon() * self.width)
        add = loader.backend.pointwise(scale=(size / 2) ** 0.5)
        return lambda ids, embedded: add(table.lookup(ids), addend=norm(project(embedded)))

    def _per_layer_update(self, name: str, index: int) -> _Step:
        loader, first = self.loader, index * self.family.per_layer_width
        gate = loader.replicated(f"{name}.per_layer_input_gate")
        gated = loader.backend.pointwise(ACTIVATIONS[self.activation], first_factor=first)
        project = loader.replicated(f"{name}.per_layer_projection")
        norm = self.norm(f"{name}.post_per_layer_input_norm")
        return lambda residual, extras: norm(project(gated(gate(residual), extras)), None)
