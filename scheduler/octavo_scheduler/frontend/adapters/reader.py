"""Reads an adapter's folder into the form that workers take, and refuses one that does not fit.

Every check is made here, so a bad adapter reaches no worker.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError

from octavo_common import families, hub, tensor_names, weights
from octavo_common.errors import FatalError, check_one_of, first_line
from octavo_common.protos import worker_pb2 as pb
from octavo_common.tensor_info import TensorInfo
from octavo_scheduler.adapter_room import Room
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend.adapters import own_chat, peft_config
from octavo_scheduler.frontend.adapters.targets import HEAD, targets_of
from octavo_scheduler.frontend.model_files import read_json
from octavo_scheduler.frontend.request import MAX_LABEL_LENGTH
from octavo_scheduler.params import Adapter

PIECE_BYTES = 2 << 20  # a piece ends after the layer that takes it to this size

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
FILES = [_CONFIG, _WEIGHTS, *own_chat.FILES]  # no other file is read
_MAX_TEXT_BYTES = 16 << 20  # for each file except the weights
_TENSOR = re.compile(r"(.*)\.lora_([AB])\.weight")
# For each float type: the integer type of its size, and the bits that an infinity or a NaN sets.
_EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}


class _Module(NamedTuple):
    """What the files have for one linear module."""

    scale: float
    matrices: dict[str, TensorInfo]  # A and B


def check_name(name: str, config: SchedulerConfig) -> None:
    if not (0 < len(name) <= MAX_LABEL_LENGTH and name.isprintable()):
        raise FatalError(f"an adapter's name must be 1 to {MAX_LABEL_LENGTH} printable characters")
    if name in config.served_names:
        raise FatalError(f"{name} is the name of the model itself")


def read(folder: Path, model: pb.Model) -> Adapter:
    """Reads and checks an adapter. This is slow. Raises FatalError.

    It handles a tensor at a time, so that in a thread it never holds the GIL for long.
    """
    with _naming_the_fault():
        config = _checked_config(folder)
        chat = own_chat.read(folder)
        stamp = weights.stamp([file := folder / _WEIGHTS])
        modules = _modules(_header(file), config, json.loads(model.config_json))
        with file.open("rb") as stream:
            pieces = tuple(_pieces(modules, stream))
    if weights.stamp([file]) != stamp:
        raise FatalError(f"{_WEIGHTS} changed as it was read")
    digest = weights.digest(hashlib.sha256(each).hexdigest() for each in pieces)
    return Adapter(digest, pieces, chat)


@contextmanager
def _naming_the_fault() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FatalError(f"cannot read it: {error.strerror}") from error
    except (AttributeError, TypeError, re.error, RecursionError) as error:
        raise FatalError(f"{_CONFIG} is not valid: {first_line(error)}") from error


def find(source: str, room: Room, model: pb.Model) -> Path:
    """Returns the adapter's folder. Raises FatalError if its files are too large to read."""
    folder = Path(source).expanduser() if source.startswith("~/") else Path(source)
    with _naming_the_fault():
        if not (source and folder.is_dir()):
            if not source or folder.exists() or source.startswith(("/", ".", "~")):
                raise FatalError(
                    f"{source!r} is neither a folder on the scheduler's host nor a Hub name"
                )
            folder = _download(source, room, model)
        if not (folder / _CONFIG).is_file():
            raise FatalError(f"{source} has no {_CONFIG}, which peft's save_pretrained writes")
        if not (folder / _WEIGHTS).is_file():
            with hub.explaining_missing_files(source, folder):
                raise FatalError(
                    f"{source} has no {_WEIGHTS}; save a .bin again with safe_serialization=True"
                )
        sizes = {name: (folder / name).stat().st_size for name in FILES if (folder / name).exists()}
        _check_text_sizes(sizes)
        _check_room(sizes[_WEIGHTS], folder, room, model)
    return folder


def _download(source: str, room: Room, model: pb.Model) -> Path:
    """Checks the files' sizes and the config, before it downloads any weights."""
    _check_text_sizes(sizes := hub.file_sizes(source, FILES))
    try:
        folder = hub.fetch(source, None, [], anchor=_CONFIG)
    except FatalError as error:
        raise FatalError(f"the scheduler's host has no such folder, and {error}") from error
    _check_room(sizes.get(_WEIGHTS, 0), folder, room, model)
    _checked_config(folder)
    return hub.fetch(source, folder.name, FILES, anchor=_CONFIG)


def _check_text_sizes(sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if name != _WEIGHTS and size > _MAX_TEXT_BYTES:
            raise FatalError(f"its {name} has {size} bytes, and the limit is {_MAX_TEXT_BYTES}")


def _check_room(size: int, folder: Path, room: Room, model: pb.Model) -> None:
    """`size` is the weight file's. Any copy of the head in it is never read, so takes no room."""
    if HEAD in str(read_json(folder / _CONFIG).get("target_modules")):
        size -= 4 * math.prod(targets_of(json.loads(model.config_json))[HEAD])  # at most
    if objection := room.objection(size):
        raise FatalError(objection)


def _checked_config(folder: Path) -> dict[str, Any]:
    peft_config.check(config := read_json(folder / _CONFIG))
    return config


def _header(file: Path) -> list[TensorInfo]:
    try:
        return weights.safetensors_header(file)
    except (SafetensorError, ValueError) as error:
        raise FatalError(f"{_WEIGHTS} is damaged: {first_line(error)}") from error


def _is_copy_of_head(info: TensorInfo) -> bool:
    """peft saves the frozen head beside an adapter that changes it."""
    return info.name.endswith(f".{HEAD}.base_layer.weight")


def _modules(
    tensors: list[TensorInfo], config: Mapping[str, Any], model: Mapping[str, Any]
) -> dict[str, _Module]:
    """Makes every check that needs only the weight file's header."""
    modules: dict[str, _Module] = {}
    targets, family = targets_of(model), families.of(model)
    for info in sorted(tensors):
        short = info.name.removeprefix("base_model.model.")
        if tensor_names.is_unloaded(short) or family.is_unused(tensor_names.canonical(short)):
            continue
        if _is_copy_of_head(info):
            if info.shape != targets[HEAD]:
                raise FatalError(f"it resizes the vocabulary: {info.name} is {list(info.shape)}")
            continue
        match = _TENSOR.fullmatch(short)
        name = tensor_names.canonical(short).partition(".lora_")[0]
        if not match or name not in targets:
            raise FatalError(
                f"its tensor {info.name} is not for this model's attention, dense MLPs or head"
            )
        if not peft_config.is_target(config, match[1]):
            raise FatalError(f"it has a tensor {info.name}, which its target_modules leave out")
        rank, scale = peft_config.rank_and_scale(config, match[1])
        outputs, inputs = targets[name]
        if list(info.shape) != (shape := [rank, inputs] if match[2] == "A" else [outputs, rank]):
            raise FatalError(
                f"{info.name} has the shape {list(info.shape)}, "
                f"and this model and its rank imply {shape}"
            )
        check_one_of("tensor type", info.type, _EXPONENTS)
        modules.setdefault(name, _Module(scale, {})).matrices[match[2]] = info
    for name, module in modules.items():
        if len(module.matrices) < 2:
            raise FatalError(f"it has only one of lora_A and lora_B for {name}")
    if not modules:
        raise FatalError(f"{_WEIGHTS} has no tensor for this model")
    return modules


def _pieces(modules: dict[str, _Module], stream: BinaryIO) -> Iterator[bytes]:
    """Yields serialised pieces. Protobuf parses their concatenation as one message."""
    parts: list[bytes] = []
    for _, layer in groupby(sorted(modules), lambda name: re.findall(r"\.\d+\.", name)):
        if sum(map(len, parts)) >= PIECE_BYTES:
            yield b"".join(parts)
            parts = []
        for name in layer:
            a, b = (_matrix(modules[name].matrices[kind], stream) for kind in "AB")
            module = pb.LoraModule(name=name, a=a, b=b, scale=modules[name].scale)
            parts.append(pb.Adapter(modules=[module]).SerializeToString())
    yield b"".join(parts)


def _matrix(info: TensorInfo, stream: BinaryIO) -> pb.LoraMatrix:
    stream.seek(info.start)
    if len(data := stream.read(info.size)) < info.size:
        raise FatalError(f"{_WEIGHTS} changed as it was read")
    integers, exponent = _EXPONENTS[info.type]
    if (np.frombuffer(data, integers) & exponent == exponent).any():
        raise FatalError(f"{info.name} has a value that is not finite")
    return pb.LoraMatrix(type=info.type, rows=info.shape[0], data=data)
