"""A step's changes to the biases, penalties and bans that the worker keeps for its sequences."""

from octavo_common.protos import worker_pb2 as pb
from octavo_scheduler.core.request.state import RequestState
from octavo_scheduler.core.step.packing import pack_ints, pack_records


class LogitEdits:
    """New requests' edits, and tokens that the worker's penalties would otherwise not count."""

    def __init__(self) -> None:
        self._new: list[pb.NewLogitEdits] = []
        self.forced_tokens: list[tuple[int, int]] = []  # (sequence id, token)
        self.accepted_tokens: list[tuple[int, int]] = []  # likewise

    def add(self, request: RequestState) -> None:
        """Sends all that the worker needs to edit the logits of the request's sequences."""
        params = request.params
        sampling = params.sampling
        bans_stop_ids = params.min_tokens and params.stop_ids and not params.grammar  # a mask does
        has_bias = sampling.logit_bias.ids or sampling.allowed_token_ids
        if not (has_bias or sampling.has_penalty or bans_stop_ids):
            return
        edits = pb.NewLogitEdits(
            sequence_ids=pack_ints([sequence.id for sequence in request.sequences]),
            bias_ids=sampling.logit_bias.ids,
            bias_values=sampling.logit_bias.values,
            allowed_ids=sampling.allowed_token_ids,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
        )
        prompt_len = len(request.prompt)
        if sampling.has_penalty:
            edits.prompt = request.prompt.tobytes()
            edits.outputs.extend(each.tokens[prompt_len:].tobytes() for each in request.sequences)
        if bans_stop_ids:
            edits.banned_ids = pack_ints(params.stop_ids)
            edits.min_len = prompt_len + params.min_tokens
        self._new.append(edits)

    def pack(self, message: pb.Step) -> None:
        if self._new or self.forced_tokens or self.accepted_tokens:
            message.new_logit_edits.extend(self._new)
            message.forced_tokens = pack_records(self.forced_tokens)
            message.accepted_tokens = pack_records(self.accepted_tokens)
