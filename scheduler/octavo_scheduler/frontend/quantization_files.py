"""Quantisation settings that a model keeps in a file of their own, and not in config.json."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from octavo_common import weights

Json = dict[str, Any]


def with_settings(config: Json, folder: Path, read_json: Callable[[Path], Json]) -> Json:
    """The config, with the `quantization_config` that such a file implies, if it has none."""
    if config.get("quantization_config"):
        return config
    if (file := folder / "hf_quant_config.json").exists():  # NVIDIA's ModelOpt writes it
        return config | {"quantization_config": read_json(file) | {"quant_method": "modelopt"}}
    if (file := folder / "quant_config.json").exists():  # early AutoAWQ
        own = read_json(file)
        names = {"bits": own.get("w_bit", 4), "group_size": own.get("q_group_size", 128)}
        return config | {"quantization_config": {"quant_method": "awq"} | names | own}
    if not (file := folder / "quantize_config.json").exists():  # AutoGPTQ
        return config
    own = read_json(file)
    config = config | {"quantization_config": {"quant_method": "gptq"} | own}
    stated = own.get("model_file_base_name")
    usual = f"gptq_model-{own.get('bits')}bit-{own.get('group_size')}g"
    name = f"{stated or usual}.safetensors"
    is_named = stated not in (None, "model") or (folder / name).exists()
    if is_named and not weights.file_names(folder, config):
        config["transformers_weights"] = name
    return config
