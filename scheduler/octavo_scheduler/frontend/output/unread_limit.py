"""`--max-unread-output`: bounds the memory that callers who do not read can hold."""

from collections.abc import Collection
from operator import attrgetter

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.output.answer import Answer

# A beam search or a scored prompt gives much output at once, so size alone does not end a request.
STALLED_SECONDS = 5


def over_limit(answers: Collection[Answer], config: SchedulerConfig) -> list[Answer]:
    """The answers to end.

    An answer ends if it is over the limit and its reader has stalled. The largest answers also end,
    until the rest fit the front end's overall limit.
    """
    total = sum(answer.num_unread_bytes for answer in answers)
    if total <= config.max_unread_output:
        return []
    ended = []
    for answer in sorted(answers, key=attrgetter("num_unread_bytes"), reverse=True):
        is_stalled = answer.seconds_since_last_read > STALLED_SECONDS
        is_over = is_stalled and answer.num_unread_bytes > config.max_unread_output
        if is_over or total > config.max_unread_in_frontend:
            ended.append(answer)
            total -= answer.num_unread_bytes
    return ended


def error(config: SchedulerConfig) -> RequestError:
    message = (
        "the answer was not read in time, and the server keeps only "
        f"{config.max_unread_output} bytes of it (--max-unread-output)"
    )
    return RequestError(Reason.SLOW_READER, message)
