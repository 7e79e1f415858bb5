"""Reads a model's config and tokenizer. Only workers load its weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, TokenizersBackend

from octavo_common import architectures, hub, weights
from octavo_common.errors import FatalError, first_line
from octavo_common.protos import generation_pb2, worker_pb2
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.chat.template import ChatTemplate
from octavo_scheduler.frontend.text.escaping import Escaper
from octavo_scheduler.frontend.text.tokenizer import Tokenizer
from octavo_scheduler.frontend.validation.sampling import default_sampling
from octavo_scheduler.grammar.messages import TokenizerSpec
from octavo_scheduler.messages import ModelWeights

_TEXT_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


@dataclass(frozen=True)
class ServedModel:
    """All that a front end knows of the model."""

    name: str  # the first of its served names
    architecture: str
    spec: worker_pb2.Model  # what workers are told
    weights: ModelWeights
    tokenizer: Tokenizer
    prompt_escaper: Escaper  # of the added tokens that lie past the model's embeddings
    chat_template: ChatTemplate | None
    eos_token_ids: frozenset[int]
    end_id: int | None  # the one of those that a finished grammar ends an answer with
    default_sampling: generation_pb2.Sampling

    def tokenizer_spec(self) -> TokenizerSpec:
        markers = self.chat_template.marker_ids.values() if self.chat_template else ()
        vocab_size = self.spec.vocab_size
        control_ids = frozenset([*markers, *range(vocab_size, self.tokenizer.size)])
        return TokenizerSpec(self.tokenizer.to_json(), vocab_size, control_ids, self.end_id)


def load(options: SchedulerConfig) -> ServedModel:
    """Downloads the files if need be. Raises FatalError if the model cannot be served."""
    is_folder = Path(options.model).is_dir()
    if is_folder and options.revision:
        raise FatalError("--revision is for a model on the Hub, not a folder")
    folder = hub.fetch(options.model, options.revision, _TEXT_FILES)
    config = _read_config(folder)
    hf_tokenizer = _read_tokenizer(folder, options.chat_template)
    tokenizer = Tokenizer(hf_tokenizer)
    generation_file = folder / "generation_config.json"
    generation = _read_json(generation_file) if generation_file.exists() else {}

    positions = config.max_position_embeddings
    if options.max_model_len and options.max_model_len > positions:
        raise FatalError(
            f"--max-model-len {options.max_model_len} is above the model's {positions} positions"
        )
    # The writer's version and the path would make equal models look different to a worker.
    settings = config.to_dict() | {"transformers_version": None, "_name_or_path": None}
    architectures.check_settings(settings)
    spec = worker_pb2.Model(
        source=str(folder.resolve()) if is_folder else options.model,
        revision="" if is_folder else folder.name,
        config_json=json.dumps(settings, sort_keys=True),
        vocab_size=min(config.vocab_size, tokenizer.size),
        max_len=options.max_model_len or positions,
    )
    ends = [settings.get("eos_token_id"), generation.get("eos_token_id"), hf_tokenizer.eos_token_id]
    stated = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    eos = [token for token in stated if isinstance(token, int) and 0 <= token < spec.vocab_size]
    added = tokenizer.vocabulary.added_ids
    unembedded = {spelling for spelling, token in added.items() if token >= spec.vocab_size}
    try:
        sampling = default_sampling(generation, spec.vocab_size)
    except RequestError as error:
        raise FatalError(f"{generation_file}: {error}") from error
    return ServedModel(
        name=options.served_names[0],
        architecture=config.model_type,
        spec=spec,
        weights=_find_weights(folder, spec),
        tokenizer=tokenizer,
        prompt_escaper=Escaper(unembedded),
        chat_template=ChatTemplate(tokenizer, options, unembedded)
        if tokenizer.has_chat_template
        else None,
        eos_token_ids=frozenset(eos),
        end_id=eos[-1] if eos else None,
        default_sampling=sampling,
    )


def _find_weights(folder: Path, spec: worker_pb2.Model) -> ModelWeights:
    """Downloads no weights: those of a Hub model that is not in the cache are known by hash."""
    files = [folder / name for name in weights.file_names(folder)]
    if not spec.revision or (files and all(map(Path.exists, files))):
        return ModelWeights(files)
    hashes = hub.file_hashes(spec.source, spec.revision)
    names = weights.file_names(folder, elsewhere=hashes)
    if names and hashes.keys() >= set(names):
        return ModelWeights(digest=weights.digest(hashes[name] for name in names))
    return ModelWeights()


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())  # from bytes, so that a byte-order mark is fine
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot read {file}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise FatalError(f"{file} must hold a JSON object")
    return content


def _read_config(folder: Path) -> Any:
    file = folder / "config.json"
    settings = _read_json(file)
    kind = settings.pop("model_type", None)
    if not isinstance(kind, str):
        raise FatalError(f"{file} names no model_type")
    architectures.check_model_type(kind)
    try:
        return AutoConfig.for_model(kind, **settings)
    except Exception as error:  # transformers raises many kinds
        raise FatalError(f"{file} is not valid: {' '.join(str(error).split())}") from error


def _read_tokenizer(folder: Path, chat_template: Path | None) -> TokenizersBackend:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise many kinds
        raise FatalError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
    # Given no files, transformers makes a tokenizer of special tokens alone, without complaint.
    if not isinstance(tokenizer, TokenizersBackend) or len(tokenizer) <= len(
        tokenizer.added_tokens_decoder
    ):
        raise FatalError(f"{folder} has no tokenizer.json")
    if chat_template:
        try:
            tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
            tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise FatalError(f"--chat-template {chat_template}: {first_line(error)}") from error
    return tokenizer
