"""Reads `--draft-model`'s files, and checks that its tokens are the served model's."""

import json
from dataclasses import replace

import structlog

from octavo_common.errors import FatalError
from octavo_common.protos import worker_pb2
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model_files
from octavo_scheduler.frontend.model import ServedModel

log = structlog.get_logger()


def load(options: SchedulerConfig, served: ServedModel) -> worker_pb2.Model | None:
    """What workers are told of the draft model, if there is one. Raises FatalError."""
    if not options.draft_model:
        if options.draft_quantization != "auto":
            log.warning("ignoring --draft-quantization, since there is no --draft-model")
        return None
    if options.speculation == "off":
        log.warning("ignoring --draft-model, since --speculation is off")
        return None
    asked = options.draft_quantization
    try:
        files = _read(replace(options, model=options.draft_model, revision=None, hf_overrides=None))
        _check_vocabulary(files, served)
        if "linear_attention" in (files.settings.get("layer_types") or ()):
            raise FatalError("a draft model with recurrent layers is not supported")
        if files.quantized_as and asked not in ("auto", "none"):
            raise FatalError(
                f"it is quantised, as {files.quantized_as}: leave --draft-quantization unset"
            )
    except FatalError as error:
        raise FatalError(f"--draft-model {options.draft_model}: {error}") from error
    return worker_pb2.Model(
        source=files.source,
        revision=files.revision,
        config_json=json.dumps(files.settings, sort_keys=True),
        vocab_size=served.spec.vocab_size,
        max_len=min(served.spec.max_len, files.max_positions),
        quantization="" if files.quantized_as or asked == "none" else asked,
    )


def _read(options: SchedulerConfig) -> model_files.ModelFiles:
    """Uses `--tokenizer` only if the draft model's own is unreadable: it could hide a mismatch."""
    try:
        return model_files.read(replace(options, tokenizer=None))
    except FatalError:
        if not options.tokenizer:
            raise
        return model_files.read(options)


def _check_vocabulary(files: model_files.ModelFiles, served: ServedModel) -> None:
    """Added tokens may have other names, as in a fine-tune, but each needs an embedding."""
    mismatch = "its vocabulary is not the served model's"
    size = served.spec.vocab_size
    if (own_size := files.settings["vocab_size"]) < size:
        raise FatalError(f"{mismatch}: it has embeddings for only {own_size} of {size} tokens")
    vocabulary = served.tokenizer.vocabulary
    added = {*vocabulary.added_ids.values(), *files.tokenizer.added_tokens_decoder}
    own_piece = files.tokenizer.backend_tokenizer.id_to_token
    for token in range(size):
        if token not in added and (own := own_piece(token)) != (piece := vocabulary.piece(token)):
            raise FatalError(f"{mismatch}: its token {token} is {own!r}, and not {piece!r}")
