"""What a stream has delivered, so that a client can resume the stream from there."""

from octavo.errors import Error
from octavo.replies import Reply, reply_of
from octavo_common.protos import generation_pb2 as pb


class StreamState:
    """Follows one stream through all of its attempts."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        self._request = request
        self._resume = pb.Resume()
        self._has_message = False
        self._num_scores = 0  # prompt logprobs, which start again if no token had come
        self._num_scores_to_skip = 0
        self._is_complete = False

    def goes_on_after(self, error: Error) -> bool:
        """Whether to resume: False if the stream was complete. Raises if it cannot resume."""
        if self._has_message and not (self._resume.checkpoint or self._is_complete):
            raise error
        return not self._is_complete

    def next_request(self) -> pb.GenerateRequest:
        if not self._has_message:
            return self._request
        self._num_scores_to_skip = self._num_scores
        request = pb.GenerateRequest(resume=self._resume)
        request.MergeFrom(self._request)
        return request

    def take(self, message: pb.StreamGenerateResponse) -> Reply:
        """Notes a message, and returns it without what the caller has already received."""
        self._has_message = True
        if message.checkpoint:
            self._resume.checkpoint = message.checkpoint
        if scores := message.prompt_logprobs:
            skipped = min(self._num_scores_to_skip, len(scores))
            del scores[:skipped]
            self._num_scores_to_skip -= skipped
            self._num_scores += len(scores)
        delivered = self._resume.choices
        for choice in message.choices[:]:
            while len(delivered) <= choice.index:
                delivered.add()
            delivered[choice.index].token_ids.extend(choice.token_ids[:])
        self._is_complete = message.HasField("usage")
        return reply_of(message)
