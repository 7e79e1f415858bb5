"""The model that a front end serves: its files, together with the options that bear on it."""

import json
from dataclasses import dataclass
from pathlib import Path

import jinja2
import structlog
from transformers import TokenizersBackend

from octavo_common import architectures, gguf_header, quantization
from octavo_common.errors import FatalError, first_line
from octavo_common.protos import generation_pb2, worker_pb2
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend import model_config, model_files
from octavo_scheduler.frontend.chat.template import ChatTemplate
from octavo_scheduler.frontend.text.escaping import Escaper
from octavo_scheduler.frontend.text.tokenizer import Tokenizer
from octavo_scheduler.frontend.validation.sampling import default_sampling
from octavo_scheduler.grammar.messages import TokenizerSpec
from octavo_scheduler.messages import ModelWeights

log = structlog.get_logger()

_HELLO = [{"role": "user", "content": "Hello"}]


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
    long_rope_threshold: int

    def tokenizer_spec(self) -> TokenizerSpec:
        markers = self.chat_template.marker_ids.values() if self.chat_template else ()
        vocab_size = self.spec.vocab_size
        control_ids = frozenset([*markers, *range(vocab_size, self.tokenizer.size)])
        return TokenizerSpec(self.tokenizer.to_json(), vocab_size, control_ids, self.end_id)


def load(options: SchedulerConfig) -> ServedModel:
    """Downloads the files if need be. Raises FatalError if the model cannot be served."""
    files = model_files.read(options)
    if options.chat_template:
        _set_chat_template(files.tokenizer, options.chat_template)
    else:
        _drop_broken_templates(files.tokenizer)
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
    )
    # Not from `files.settings`, where transformers' default may be any token of this vocabulary.
    configs = files.stated.get("text_config") or {}, files.stated, files.generation
    ends = [each.get("eos_token_id") for each in configs]
    ends.append(files.tokenizer.eos_token_id)
    stated = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    eos = [token for token in stated if isinstance(token, int) and 0 <= token < spec.vocab_size]
    added = tokenizer.vocabulary.added_ids
    unembedded = {spelling for spelling, token in added.items() if token >= spec.vocab_size}
    try:
        sampling = default_sampling(files.generation, spec.vocab_size)
    except RequestError as error:
        raise FatalError(f"{files.generation_file}: {error}") from error
    model_config.warn_of_unapplied(files.stated, files.generation)
    return ServedModel(
        name=options.served_names[0],
        architecture=files.settings["model_type"],
        spec=spec,
        weights=files.weights,
        tokenizer=tokenizer,
        prompt_escaper=Escaper(unembedded),
        chat_template=ChatTemplate(tokenizer, options, unembedded)
        if tokenizer.has_chat_template
        else None,
        eos_token_ids=frozenset(eos),
        end_id=eos[-1] if eos else None,
        default_sampling=sampling,
        long_rope_threshold=architectures.long_rope_threshold(files.settings),
    )


def _quantization_on_load(options: SchedulerConfig, stored: str | None) -> str:
    """What workers are to make of the weights. As in vLLM, the option may name what they are."""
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


def _set_chat_template(tokenizer: TokenizersBackend, chat_template: Path) -> None:
    try:
        tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
        tokenizer.apply_chat_template(_HELLO, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise FatalError(f"--chat-template {chat_template}: {first_line(error)}") from error


def _drop_broken_templates(tokenizer: TokenizersBackend) -> None:
    """Names each template that cannot be parsed. Without one, the model still completes prompts."""
    own = tokenizer.chat_template
    for name, template in (dict(own) if isinstance(own, dict) else {"default": own}).items():
        try:
            tokenizer.apply_chat_template(_HELLO, chat_template=template, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            log.warning(
                "a chat template has a syntax error, and is not used: give --chat-template",
                template=name,
                reason=f"line {error.lineno}: {error.message}",
            )
            if name == "default":
                tokenizer.chat_template = None
            else:
                del own[name]
        except Exception:  # there may be none, and one may refuse any chat
            continue
