"""Accounts for the settings in a model's config files: each is followed, refused or named."""

from collections.abc import Mapping
from typing import Any

import structlog
from transformers import AutoConfig

from octavo_common import architectures, families
from octavo_common.errors import FatalError, check_one_of
from octavo_scheduler.frontend import overrides

log = structlog.get_logger()

# transformers' settings that change what `generate` returns, with the values that change nothing.
# Old files list every setting at its default, so `max_length` and `top_k` have their defaults here.
_APPLIED = {
    "bad_words_ids": [], "begin_suppress_tokens": [], "do_sample": False, "frequency_penalty": 0,
    "max_new_tokens": None, "min_new_tokens": 0, "min_p": 0, "presence_penalty": 0,
    "repetition_penalty": 1, "stop_strings": [], "suppress_tokens": [], "temperature": 1,
    "top_k": 50, "top_p": 1,
}  # fmt: skip
_UNAPPLIED = {
    "constraints": [], "diversity_penalty": 0, "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "epsilon_cutoff": 0,
    "eta_cutoff": 0, "exponential_decay_length_penalty": None, "force_words_ids": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "guidance_scale": 1,
    "length_penalty": 1, "max_length": 20, "max_time": None, "min_length": 0,
    "no_repeat_ngram_size": 0, "num_beam_groups": 1, "num_beams": 1, "num_return_sequences": 1,
    "penalty_alpha": 0, "sequence_bias": [], "token_healing": False, "top_h": None, "typical_p": 1,
    "watermarking_config": None,
}  # fmt: skip
# The top-level settings of a multimodal config that also apply to its text model.
_OF_THE_WHOLE = ("quantization_config", "tie_word_embeddings", "transformers_weights")


def complete(stated: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """The config as transformers completes it. Raises FatalError if no worker can run it."""
    if not isinstance(kind := stated.get("model_type"), str):
        raise FatalError(f"{origin} names no model_type")
    check_one_of("architecture", kind, sorted(families.RECORDS))
    kind = families.by_model_type()[kind].model_type(stated)
    try:
        config = AutoConfig.for_model(kind, **{k: stated[k] for k in stated if k != "model_type"})
    except Exception as error:  # transformers raises many kinds
        raise FatalError(f"{origin} is not valid: {' '.join(str(error).split())}") from error
    settings: dict[str, Any] = config.to_dict()
    prefix = type(config).__name__.removesuffix("Config")
    if "text_config" in config.sub_configs:  # a multimodal model, whose text model is served
        whole = {name: settings[name] for name in _OF_THE_WHOLE if name in settings}
        config = config.text_config
        settings = config.to_dict() | whole
    try:
        check_one_of("architecture", settings["model_type"], sorted(families.RECORDS))
        architectures.check_classes(stated.get("architectures"), prefix)
        architectures.check_settings(settings, type(config)().to_dict())
    except FatalError as error:
        raise FatalError(f"{origin}: {error}") from error
    except (IndexError, KeyError, TypeError) as error:
        raise FatalError(f"{origin} is not valid: {error!r}") from error
    # The writer's version and the path would make equal models look different to a worker.
    return settings | {"transformers_version": None, "_name_or_path": None}


def overridden(
    stated: Mapping[str, Any], changes: Mapping[str, Any] | None, origin: object
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config with `--hf-overrides`, before and after transformers completes it."""
    if not changes:
        return dict(stated), complete(stated, origin)
    config = overrides.of_config(stated, changes)
    settings = complete(config, f"{origin} with --hf-overrides")
    if unread := _unread(AutoConfig.for_model(config["model_type"]), stated, changes):
        log.warning("ignoring --hf-overrides that the model does not have", settings=unread)
    return config, settings


def _unread(defaults: Any, stated: Mapping[str, Any], changes: Mapping[str, Any]) -> list[str]:
    """The overrides that neither the file nor transformers' config class knows."""
    ropes = overrides.ROPE_SETTINGS if hasattr(defaults, "rope_parameters") else ()
    known = {*stated, *ropes, *_OF_THE_WHOLE, "eos_token_id"}
    names = [name for name in changes if name not in known and not hasattr(defaults, name)]
    if isinstance(text := changes.get("text_config"), dict) and hasattr(defaults, "text_config"):
        inner = _unread(defaults.text_config, stated.get("text_config") or {}, text)
        names += [f"text_config.{name}" for name in inner]
    return names


def warn_of_unapplied(
    config: Mapping[str, Any], generation: Mapping[str, Any], changes: Mapping[str, Any]
) -> None:
    """Names the generation settings that a request's defaults do not follow.

    `changes` are those of `--override-generation-config`, where an unknown name is probably a typo.
    """
    unknown = dict.fromkeys(changes.keys() - _APPLIED.keys() - {"eos_token_id"})
    only_in_config = {name: value for name, value in config.items() if name not in generation}
    for file, values, neutral in (
        (
            "generation_config.json",
            generation,
            {n: _UNAPPLIED[n] for n in _UNAPPLIED.keys() - changes},
        ),
        ("--override-generation-config", changes, unknown | _UNAPPLIED),
        ("config.json", only_in_config, _APPLIED | _UNAPPLIED),
    ):
        if names := [name for name in neutral if values.get(name) not in (None, neutral[name])]:
            log.warning(
                "some of the model's generation settings are not applied: set them in requests",
                file=file,
                settings=sorted(names),
            )
