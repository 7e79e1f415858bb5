"""Quantisation settings that a model keeps in a file of their own, and not in config.json."""

from collections.abc import Callable, Container
from pathlib import Path

from octavo_common import weights
from octavo_scheduler.json_values import Json


def with_settings(
    config: Json,
    folder: Path,
    read_json: Callable[[Path], Json],
    list_remote: Callable[[], Container[str]],
) -> Json:
    """The config, with the `quantization_config` that such a file implies, if it has none.

    `list_remote` gives the weight files that the model has, though they may not be in the folder.
    """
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
    own, remote = read_json(file), list_remote()
    config = config | {"quantization_config": {"quant_method": "gptq"} | own}
    usual = f"gptq_model-{own.get('bits')}bit-{own.get('group_size')}g"
    name = f"{own.get('model_file_base_name') or usual}.safetensors"
    exists = name in remote or (folder / name).exists()
    if exists and not weights.file_names(folder, config, remote):
        config["transformers_weights"] = name
    return config
