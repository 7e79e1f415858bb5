"""Checks everything in a request but its input, and turns it into the core's settings."""

from array import array

from octavo_common.logprobs_mode import gives_logits, is_processed
from octavo_common.protos.generation_pb2 import GenerateRequest, Stopping
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.model import ServedModel
from octavo_scheduler.frontend.request import MAX_LABEL_LENGTH
from octavo_scheduler.frontend.validation import checks, sampling
from octavo_scheduler.params import BeamParams, Params, SamplingParams

MAX_N = 128
MAX_BEAM_WIDTH = 64
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_BEAM_STOP_TOKEN_IDS = 64  # each is one more candidate for every beam in every step
MAX_LOGPROB_TOKEN_IDS = 256
MAX_PRIORITY = 1000

_INT32 = 2**31 - 1


def params_of(message: GenerateRequest, model: ServedModel, max_num_seqs: int) -> Params:
    """An unset `max_tokens` may exceed the context, and `Request.fitted_to` then cuts it."""
    stopping = message.stopping
    vocab_size = model.spec.vocab_size
    min_tokens, max_tokens = _length_limits(stopping, model)
    if max_tokens == 0 and (not message.prompt_logprobs or message.HasField("beam")):
        raise invalid("stopping.max_tokens", "may be 0 only with prompt_logprobs, and without beam")
    checks.at_most("stopping.stop", stopping.stop, MAX_STOP_STRINGS, "strings")
    for stop in stopping.stop:
        if not stop:
            raise invalid("stopping.stop", "holds an empty string")
        checks.at_most("stopping.stop", stop, MAX_STOP_STRING_LENGTH, "characters in a string")
    checks.in_range(
        "top_logprobs", message.top_logprobs, 0, min(checks.MAX_TOP_LOGPROBS, vocab_size)
    )
    if message.top_logprobs and not (message.logprobs or message.prompt_logprobs):
        raise invalid("top_logprobs", "needs logprobs or prompt_logprobs to be true")
    checks.in_range("priority", message.priority, -MAX_PRIORITY, MAX_PRIORITY)
    if message.truncation_side not in ("", "left", "right"):
        raise invalid("truncation_side", 'must be "left" or "right"')
    for label in ("correlation_id", "cache_salt"):
        checks.at_most(label, getattr(message, label), MAX_LABEL_LENGTH, "characters")

    stop_ids = _stop_ids(stopping, model, min_tokens)
    allowed = message.sampling.allowed_token_ids
    if min_tokens and allowed and stop_ids.issuperset(allowed):
        raise invalid("sampling.allowed_token_ids", "with min_tokens, leaves no token to choose")
    beam = _beam(message, len(stop_ids), vocab_size, max_num_seqs)
    mode = model.logprobs_mode
    if beam and message.logprobs and gives_logits(mode):
        raise invalid("logprobs", f"cannot be used with beam, under --logprobs-mode {mode}")
    n = message.n if message.HasField("n") else 1
    checks.in_range("n", n, 1, beam.width if beam else min(MAX_N, max_num_seqs))
    return Params(
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        stop_ids=stop_ids,
        sampling=SamplingParams(temperature=0)
        if beam
        else sampling.resolve(
            message.sampling, model.default_sampling, vocab_size, is_reported=is_processed(mode)
        ),
        beam=beam,
        n=n,
        logprobs=message.logprobs,
        prompt_logprobs=message.prompt_logprobs,
        top_logprobs=message.top_logprobs,
        logprob_token_ids=_logprob_token_ids(message, vocab_size),
        logprobs_mode=mode,
        priority=message.priority,
        cache_salt=message.cache_salt,
        positions=model.positions,
    )


def _length_limits(stopping: Stopping, model: ServedModel) -> tuple[int, int]:
    """`min_tokens` and `max_tokens`. A default gives way to the limit that the request sets."""
    defaults = model.generation
    max_tokens = max(defaults.max_new_tokens or _INT32, stopping.min_tokens)
    if stopping.HasField("max_tokens"):
        max_tokens = stopping.max_tokens
    checks.in_range("stopping.max_tokens", max_tokens, 0, _INT32)
    max_tokens = min(max_tokens, model.max_tokens_limit or _INT32)
    if not stopping.HasField("min_tokens"):
        return min(defaults.min_new_tokens, max_tokens), max_tokens
    checks.in_range("stopping.min_tokens", stopping.min_tokens, 0, max_tokens)
    return stopping.min_tokens, max_tokens


def _logprob_token_ids(message: GenerateRequest, vocab_size: int) -> bytes:
    field = "logprob_token_ids"
    if not (ids := message.logprob_token_ids):
        return b""
    if not message.logprobs:
        raise invalid(field, "needs logprobs")
    if message.HasField("beam"):
        raise invalid(field, "cannot be used with beam")
    checks.at_most(field, ids, MAX_LOGPROB_TOKEN_IDS, "ids")
    checks.token_ids(field, ids, vocab_size)
    return array("i", dict.fromkeys(ids)).tobytes()


def _stop_ids(stopping: Stopping, model: ServedModel, min_tokens: int) -> frozenset[int]:
    field = "stopping.stop_token_ids"
    checks.at_most(field, stopping.stop_token_ids, MAX_STOP_TOKEN_IDS, "ids")
    checks.token_ids(field, stopping.stop_token_ids, model.spec.vocab_size)
    ids = frozenset(stopping.stop_token_ids)
    if not stopping.ignore_eos:
        ids |= model.eos_token_ids
    if min_tokens and len(ids) == model.spec.vocab_size:
        raise invalid(field, "with min_tokens, leaves no token to choose")
    return ids


def _beam(
    message: GenerateRequest, num_stop_ids: int, vocab_size: int, max_num_seqs: int
) -> BeamParams | None:
    if not message.HasField("beam"):
        return None
    if message.sampling.ListFields():
        raise invalid("beam", "cannot be used together with sampling")
    if message.stopping.stop:
        raise invalid("stopping.stop", "cannot be used with beam; stop_token_ids can")
    checks.at_most(
        "stopping.stop_token_ids",
        message.stopping.stop_token_ids,
        MAX_BEAM_STOP_TOKEN_IDS,
        "ids with beam",
    )
    beam = message.beam
    widest = min(MAX_BEAM_WIDTH, max_num_seqs, vocab_size - num_stop_ids)
    checks.in_range("beam.width", beam.width, 1, widest)
    length_penalty = beam.length_penalty if beam.HasField("length_penalty") else 1.0
    checks.in_range("beam.length_penalty", length_penalty, -5, 5)
    return BeamParams(beam.width, beam.width + num_stop_ids, length_penalty, beam.early_stopping)
