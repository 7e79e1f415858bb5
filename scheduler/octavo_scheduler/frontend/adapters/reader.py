"""Reads an adapter's folder into the form that workers take, and refuses one that does not fit.

Every check is made here, so a bad adapter reaches no worker.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from octavo_common import hub, tensor_names
from octavo_common.errors import FatalError, check_one_of, first_line
from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend.adapters import peft_config
from octavo_scheduler.frontend.adapters.targets import Shapes, targets_of
from octavo_scheduler.frontend.model_files import read_json
from octavo_scheduler.frontend.request import MAX_LABEL_LENGTH
from octavo_scheduler.messages import LoadAdapter
from octavo_scheduler.params import Adapter

MAX_BYTES = 1 << 30

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_TENSOR = re.compile(r"(.*)\.lora_([AB])\.weight")
# Each type's integers of the same size, and the bits that are all set in an infinity or a NaN.
_EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}


def check_name(name: str, config: SchedulerConfig) -> None:
    if not (0 < len(name) <= MAX_LABEL_LENGTH and name.isprintable()):
        raise FatalError(f"an adapter's name must be 1 to {MAX_LABEL_LENGTH} printable characters")
    if name in config.served_names:
        raise FatalError(f"{name} is the name of the model itself")


def read_at_start(config: SchedulerConfig, model: pb.Model) -> list[LoadAdapter]:
    """Those of `--lora-modules`. Raises FatalError."""
    found: dict[str, LoadAdapter] = {}
    for entry in filter(str.strip, config.lora_modules or ()):
        name, _, source = map(str.strip, entry.partition("="))
        try:
            if not source:
                raise FatalError("give it as NAME=PATH")
            if name in found:
                raise FatalError("that name is given twice")
            check_name(name, config)
            found[name] = LoadAdapter(name, source, read(source, model))
        except FatalError as error:
            raise FatalError(f"--lora-modules {entry}: {error}") from error
    return list(found.values())


def read(source: str, model: pb.Model) -> Adapter:
    """`source` is a folder or a Hub name. It is slow, and raises FatalError."""
    try:
        folder = _find(source)
        config = read_json(folder / _CONFIG)
        peft_config.check(config)
        modules = _modules(_tensors(folder), config, targets_of(json.loads(model.config_json)))
    except OSError as error:
        raise FatalError(f"cannot read it: {error.strerror}") from error
    except (AttributeError, TypeError, re.error, RecursionError) as error:
        raise FatalError(f"{_CONFIG} is not valid: {first_line(error)}") from error
    data = pb.Adapter(modules=modules).SerializeToString()
    return Adapter(hashlib.sha256(data).hexdigest(), data)


def _find(source: str) -> Path:
    path = Path(source)
    if not source or path.is_file() or (source.startswith(("/", ".", "~")) and not path.exists()):
        raise FatalError(f"{source!r} is neither a folder on the scheduler's host nor a Hub name")
    folder = hub.fetch(source, None, [_WEIGHTS], anchor=_CONFIG)
    for name in (_CONFIG, _WEIGHTS):
        if not (folder / name).is_file():
            raise FatalError(f"{source} has no {name}, as peft's save_pretrained writes it")
    return folder


def _tensors(folder: Path) -> dict[str, dict[str, Any]]:
    if (size := (folder / _WEIGHTS).stat().st_size) > MAX_BYTES:
        raise FatalError(f"{_WEIGHTS} has {size} bytes, and the limit is {MAX_BYTES}")
    try:
        data = (folder / _WEIGHTS).read_bytes()
        return dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise FatalError(f"{_WEIGHTS} is damaged: {first_line(error)}") from error


def _modules(
    tensors: dict[str, dict[str, Any]], config: Mapping[str, Any], targets: Shapes
) -> list[pb.LoraModule]:
    modules: dict[str, pb.LoraModule] = {}
    for stored in sorted(tensors):
        if tensor_names.is_for_images(short := stored.removeprefix("base_model.model.")):
            continue
        match = _TENSOR.fullmatch(short)
        if not match or (name := tensor_names.canonical(match[1])) not in targets:
            raise FatalError(
                f"its tensor {stored} is not for one of this model's attention or dense MLP layers"
            )
        if not peft_config.is_target(config, match[1]):
            raise FatalError(f"it has a tensor {stored}, which its target_modules leave out")
        rank, scale = peft_config.rank_and_scale(config, match[1])
        module = modules.setdefault(name, pb.LoraModule(name=name, scale=scale))
        outputs, inputs = targets[name]
        matrix, shape = (
            (module.a, [rank, inputs]) if match[2] == "A" else (module.b, [outputs, rank])
        )
        matrix.CopyFrom(_matrix(stored, tensors.pop(stored), shape))
    for module in modules.values():
        if not (module.a.rows and module.b.rows):
            raise FatalError(f"it has only one of lora_A and lora_B for {module.name}")
    if not modules:
        raise FatalError(f"{_WEIGHTS} has no tensor for this model")
    return [modules[name] for name in sorted(modules)]


def _matrix(name: str, tensor: dict[str, Any], shape: list[int]) -> pb.LoraMatrix:
    if tensor["shape"] != shape:
        raise FatalError(
            f"{name} has the shape {tensor['shape']}, and this model and its rank imply {shape}"
        )
    check_one_of("tensor type", tensor["dtype"], _EXPONENTS)
    integers, exponent = _EXPONENTS[tensor["dtype"]]
    if (np.frombuffer(tensor["data"], integers) & exponent == exponent).any():
        raise FatalError(f"{name} has a value that is not finite")
    return pb.LoraMatrix(type=tensor["dtype"], rows=shape[0], data=bytes(tensor["data"]))
