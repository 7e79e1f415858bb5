"""Reads a model's config and tokenizer, from a folder or a GGUF file. Only workers load weights."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import structlog
from transformers import TokenizersBackend

from octavo_common import architectures, gguf_header, hub, quantization, weights
from octavo_common.errors import FatalError, first_line
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model_config, quantization_files
from octavo_scheduler.frontend.gguf import config as gguf_config
from octavo_scheduler.frontend.gguf import tokenizer as gguf_tokenizer
from octavo_scheduler.frontend.text import tokenizer_files
from octavo_scheduler.messages import ModelWeights

log = structlog.get_logger()

_TEXT_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "additional_chat_templates/*.jinja"]


@dataclass(frozen=True)
class ModelFiles:
    """What a model's files say, whatever their format."""

    source: str  # this and `revision` are as in worker.proto's Model
    revision: str
    settings: dict[str, Any]  # config.json, with transformers' defaults filled in
    quantized_as: str | None  # one of `quantization.METHODS`, or gguf
    stated: dict[str, Any]  # config.json, with only `--hf-overrides`
    generation: dict[str, Any]  # generation_config.json
    generation_file: Path
    tokenizer: TokenizersBackend
    weights: ModelWeights

    @property
    def max_positions(self) -> int:
        return architectures.max_positions(self.settings)


def read(options: SchedulerConfig) -> ModelFiles:
    """Downloads the files if need be. Raises FatalError if they cannot be read."""
    if Path(options.model).exists() and options.revision:
        raise FatalError("--revision is for a model on the Hub, not a folder or a file")
    tokenizer = None
    if options.tokenizer and options.tokenizer != options.model:
        tokenizer = _other_tokenizer(options.tokenizer)
    return (_read_gguf if gguf_header.is_gguf(options.model) else _read_folder)(options, tokenizer)


def _other_tokenizer(source: str) -> TokenizersBackend:
    path = Path(source)
    if path.is_file() or (source.startswith(("/", ".", "~")) and not path.exists()):
        raise FatalError(f"--tokenizer {source} is neither a folder nor a Hugging Face name")
    folder = hub.fetch(source, None, _TEXT_FILES, anchor="tokenizer_config.json")
    with hub.explaining_missing_files(source, folder):
        return tokenizer_files.read(folder)


def _check_same_vocabulary(
    tokenizer: TokenizersBackend, vocab_size: int, own: Mapping[int, str]
) -> None:
    """`own` has the model's ordinary tokens, if they are known. Added tokens may be renamed."""
    mismatch = "--tokenizer has another vocabulary than the model"
    pieces = tokenizer_files.ordinary_pieces(tokenizer)
    if max(pieces) >= vocab_size:
        raise FatalError(f"{mismatch}: it has {len(tokenizer)} tokens, for {vocab_size} embeddings")
    added = tokenizer.added_tokens_decoder
    for token, expected in sorted(own.items()):
        if token < vocab_size and token not in added and (piece := pieces.get(token)) != expected:
            found = "missing" if piece is None else repr(piece)
            raise FatalError(f"{mismatch}: its token {token} is {found}, and not {expected!r}")


def _read_folder(options: SchedulerConfig, tokenizer: TokenizersBackend | None) -> ModelFiles:
    folder = hub.fetch(options.model, options.revision, _TEXT_FILES)
    is_local = Path(options.model).is_dir()
    file = folder / "config.json"
    if not file.exists() and (found := min(folder.glob("*.gguf"), default=None)):
        raise FatalError(
            f"{folder} has no config.json: for a GGUF model give its file, such as {found}"
        )
    if (folder / "adapter_config.json").exists():
        advice = "give it as --lora-modules NAME=PATH"
        if not file.exists():
            raise FatalError(f"{folder} is a LoRA adapter: serve its base model, and {advice}")
        # transformers would apply the adapter, even to weights that it has been merged into.
        log.warning(f"the model's folder also has a LoRA adapter, which is not applied: {advice}")
    revision = "" if is_local else folder.name
    remote = tuple if is_local else partial(hub.file_hashes, options.model, revision)
    stated = quantization_files.with_settings(read_json(file), folder, read_json, remote)
    stated, settings = model_config.overridden(stated, options.hf_overrides, file)
    scheme = quantization.scheme_of(settings)
    generation_file = folder / "generation_config.json"
    if tokenizer is None:
        with hub.explaining_missing_files(options.model, folder):
            tokenizer = tokenizer_files.read(folder)
    else:
        own_pieces = {}
        with suppress(FatalError):  # the model may have no tokenizer of its own
            own = tokenizer_files.read(folder)
            own_pieces = tokenizer_files.ordinary_pieces(own)
            tokenizer.chat_template = tokenizer.chat_template or own.chat_template
        _check_same_vocabulary(tokenizer, settings["vocab_size"], own_pieces)
    return ModelFiles(
        source=str(folder.resolve()) if is_local else options.model,
        revision=revision,
        settings=settings,
        stated=stated,
        quantized_as=scheme.method if scheme else None,
        generation=read_json(generation_file) if generation_file.exists() else {},
        generation_file=generation_file,
        tokenizer=tokenizer,
        weights=_find_weights(folder, settings, options.model, revision),
    )


def _read_gguf(options: SchedulerConfig, tokenizer: TokenizersBackend | None) -> ModelFiles:
    files, revision = hub.fetch_gguf(options.model, options.revision)
    header = gguf_header.read(files)
    try:
        own = gguf_config.model_settings(header)
        _, settings = model_config.overridden(own, options.hf_overrides, "its config")
        gguf_config.add_rope_factors(header, settings)
        generation = gguf_config.generation_settings(header)
        if tokenizer is None:
            tokenizer = gguf_tokenizer.build(header.metadata)
        else:
            own_pieces = gguf_tokenizer.ordinary_pieces(header.metadata)
            _check_same_vocabulary(tokenizer, settings["vocab_size"], own_pieces)
        tokenizer.chat_template = tokenizer.chat_template or gguf_tokenizer.chat_template(
            header.metadata
        )
    except FatalError as error:
        raise FatalError(f"{files[0]}: {error}") from error
    is_quantized = any(info.type not in gguf_header.FLOAT_TYPES for info in header.tensors.values())
    return ModelFiles(
        # Not resolved, since a link's target may have any name.
        source=options.model if revision else str(files[0].absolute()),
        revision=revision,
        settings=settings,
        stated=options.hf_overrides or {},
        quantized_as="gguf" if is_quantized else None,
        generation=generation,
        generation_file=files[0],
        tokenizer=tokenizer,
        weights=ModelWeights(files),
    )


def _find_weights(
    folder: Path, settings: dict[str, Any], source: str, revision: str
) -> ModelWeights:
    """Downloads no weights: a Hub model that is not in the cache is known by its files' hashes."""
    files = [folder / name for name in weights.file_names(folder, settings)]
    # Beside a cached pickle, the Hub may have safetensors files, which workers would prefer.
    if not revision or (files and all(f.exists() and not weights.is_pickle(f) for f in files)):
        return ModelWeights(files)
    hashes = hub.file_hashes(source, revision)
    names = weights.file_names(folder, settings, elsewhere=hashes)
    if names and hashes.keys() >= set(names):
        return ModelWeights(digest=weights.digest(hashes[name] for name in names))
    return ModelWeights()


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())  # from bytes, so that a byte-order mark is fine
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot read {file}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise FatalError(f"{file} must hold a JSON object")
    return content
