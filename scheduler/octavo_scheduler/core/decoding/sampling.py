"""What a worker is told about sampling: settings for each token, and logit edits for a request."""

from array import array

from octavo_common import wire
from octavo_common.protos.worker_pb2 import NewLogitEdits
from octavo_scheduler.core.sequence import Sequence
from octavo_scheduler.core.sequence_group import SequenceGroup
from octavo_scheduler.params import SamplingParams


def pack_sample(
    sampling: SamplingParams, sequence: Sequence, row: int, top_logprobs: int = wire.NO_LOGPROBS
) -> bytes:
    """The `wire.Sample` for the sequence's next token. Making the tuple itself would be slower."""
    return wire.SAMPLE_STRUCT.pack(
        row,
        sequence.id,
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.min_p,
        sequence.draws.at(len(sequence.tokens)) if sampling.temperature else 0.0,
        top_logprobs,
    )


def logit_edits(group: SequenceGroup) -> NewLogitEdits | None:
    """All that a worker needs to edit the logits of the request's sequences from now on."""
    params = group.params
    sampling = params.sampling
    bans_stop_ids = params.min_tokens and params.stop_ids and not params.grammar  # its masks do
    has_bias = sampling.logit_bias.ids or sampling.allowed_token_ids
    if not (has_bias or sampling.has_penalty or bans_stop_ids):
        return None
    edits = NewLogitEdits(
        sequence_ids=array("i", [sequence.id for sequence in group.sequences]).tobytes(),
        bias_ids=sampling.logit_bias.ids,
        bias_values=sampling.logit_bias.values,
        allowed_ids=sampling.allowed_token_ids,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
    )
    if sampling.has_penalty:
        edits.prompt = group.prompt.tobytes()
        edits.outputs.extend(s.tokens[len(group.prompt) :].tobytes() for s in group.sequences)
    if bans_stop_ids:
        edits.banned_ids = array("i", params.stop_ids).tobytes()
        edits.min_len = len(group.prompt) + params.min_tokens
    return edits
