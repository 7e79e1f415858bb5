"""The model that a front end serves: its files, together with the options that bear on it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from octavo_common import gguf_header, quantization
from octavo_common.errors import FatalError
from octavo_common.positions import PositionPolicy
from octavo_common.protos import generation_pb2, worker_pb2
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend import model_config, model_files, overrides
from octavo_scheduler.frontend.chat import formats, sources
from octavo_scheduler.frontend.chat.templates import ChatTemplates
from octavo_scheduler.frontend.generation_defaults import GenerationDefaults
from octavo_scheduler.frontend.text.escaping import Escaper
from octavo_scheduler.frontend.text.tokenizer import Tokenizer
from octavo_scheduler.frontend.validation.sampling import default_sampling
from octavo_scheduler.grammar.messages import TokenizerSpec
from octavo_scheduler.messages import ModelWeights
from octavo_scheduler.params import AdapterChat


@dataclass(frozen=True)
class ServedModel:
    """All that a front end knows of the model."""

    name: str  # the first of its served names
    architecture: str
    spec: worker_pb2.Model  # what workers are told
    weights: ModelWeights
    quantized_as: str  # how its files are quantised; empty if they are not
    tokenizer: Tokenizer
    prompt_escaper: Escaper  # of the added tokens that lie past the model's embeddings
    chat_templates: ChatTemplates
    eos_token_ids: frozenset[int]
    end_id: int | None  # the end token that follows a finished grammar
    default_sampling: generation_pb2.Sampling
    generation: GenerationDefaults
    max_tokens_limit: int | None  # caps every request's `max_tokens`
    logprobs_mode: str
    positions: PositionPolicy

    def with_end_of(self, adapter: AdapterChat) -> "ServedModel":
        """A copy of the model that also stops at the adapter's own end token."""
        token = self.tokenizer.vocabulary.added_ids.get(adapter.end, self.spec.vocab_size)
        if token >= self.spec.vocab_size or token in self.eos_token_ids:
            return self
        return replace(self, eos_token_ids=self.eos_token_ids | {token})

    def tokenizer_spec(self) -> TokenizerSpec:
        markers = formats.marker_ids(self.tokenizer.vocabulary.added_ids).values()
        vocab_size = self.spec.vocab_size
        control_ids = frozenset([*markers, *range(vocab_size, self.tokenizer.size)])
        return TokenizerSpec(self.tokenizer.to_json(), vocab_size, control_ids, self.end_id)


def load(options: SchedulerConfig) -> ServedModel:
    """Downloads the files if need be. Raises FatalError if the model cannot be served."""
    files = model_files.read(options)
    if options.chat_template:
        templates = sources.from_option(files.tokenizer, options.chat_template)
    else:
        templates = sources.of_model(files.tokenizer)
    tokenizer = Tokenizer(files.tokenizer)
    if options.max_model_len and options.max_model_len > files.max_positions:
        raise FatalError(
            f"--max-model-len {options.max_model_len} is above the model's "
            f"{files.max_positions} positions"
        )
    spec = worker_pb2.Model(
        source=files.source,
        revision=files.revision,
        config_json=json.dumps(files.settings, sort_keys=True),
        vocab_size=min(files.settings["vocab_size"], tokenizer.size),
        max_len=options.max_model_len or files.max_positions,
        quantization=_quantization_on_load(options, files.quantized_as),
        overrides_json=json.dumps(changed, sort_keys=True)
        if (changed := options.hf_overrides)
        else "",
    )
    changes = options.override_generation_config or {}
    settings = overrides.of_generation(files.generation, changes)
    # Not from `files.settings`, where transformers' default may be any token of this vocabulary.
    configs = files.stated.get("text_config") or {}, files.stated, settings
    ends = [each.get("eos_token_id") for each in configs]
    ends.append(files.tokenizer.eos_token_id)
    stated = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    eos = [token for token in stated if isinstance(token, int) and 0 <= token < spec.vocab_size]
    added = tokenizer.vocabulary.added_ids
    unembedded = {spelling for spelling, token in added.items() if token >= spec.vocab_size}
    _, of_changes = _defaults(changes, spec.vocab_size, "--override-generation-config")
    sampling, generation = _defaults(settings, spec.vocab_size, files.generation_file)
    model_config.warn_of_unapplied(files.stated, settings, changes)
    return ServedModel(
        name=options.served_names[0],
        architecture=files.settings["model_type"],
        spec=spec,
        weights=files.weights,
        quantized_as=files.quantized_as or "",
        tokenizer=tokenizer,
        prompt_escaper=Escaper(unembedded),
        chat_templates=ChatTemplates(tokenizer, templates, options, unembedded),
        eos_token_ids=frozenset(eos),
        end_id=eos[-1] if eos else None,
        default_sampling=sampling,
        generation=generation,
        max_tokens_limit=of_changes.max_new_tokens,
        logprobs_mode=options.logprobs_mode,
        positions=PositionPolicy.of(files.settings),
    )


def _defaults(
    settings: Mapping[str, Any], vocab_size: int, origin: object
) -> tuple[generation_pb2.Sampling, GenerationDefaults]:
    try:
        return default_sampling(settings, vocab_size), GenerationDefaults.of(settings)
    except RequestError as error:
        raise FatalError(f"{origin}: {error}") from error


def _quantization_on_load(options: SchedulerConfig, stored: str | None) -> str:
    """How workers must quantise the weights. As in vLLM, the option may name their format."""
    asked = options.quantization
    if asked in (None, stored) or (asked == "gguf" and gguf_header.is_gguf(options.model)):
        return ""
    if stored:
        raise FatalError(f"the model is already quantised, as {stored}: leave --quantization unset")
    if asked not in quantization.ON_LOAD:
        raise FatalError(
            f"--quantization {asked} needs a checkpoint in that format, and this one is plain: "
            f"it can be quantised to {', '.join(quantization.ON_LOAD)}"
        )
    return asked
