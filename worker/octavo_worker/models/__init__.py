"""The models. A family's record, in `octavo_common.families`, names its class here."""

from pkgutil import resolve_name

from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Model


def build(loader: LayerLoader) -> Model:
    """Loads a model, and refuses its checkpoint if that has a tensor which the model left out."""
    model: Model = resolve_name(f"{__name__}.{loader.family.model}")(loader)
    loader.checkpoint.check_all_used()
    return model
