"""Shortens a conversation that is too long for the context, for a caller who asks for that."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from octavo_scheduler.frontend.chat.conversation import Conversation


def without_oldest(chat: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """Drops as few messages as possible. A message is dropped with the results of its calls.

    System messages, the last user message and the final message are always kept.
    """
    roles = [message["role"] for message in chat.messages]
    turns = list(accumulate(role != "tool" for role in roles))  # each message's
    kept = {turn for turn, role in zip(turns, roles, strict=True) if role == "system"}
    users = [turn for turn, role in zip(turns, roles, strict=True) if role == "user"]
    droppable = sorted(set(turns) - kept - {turns[-1], *users[-1:]})

    def without(count: int) -> Conversation:
        dropped = set(droppable[:count])
        messages = [m for m, turn in zip(chat.messages, turns, strict=True) if turn not in dropped]
        return replace(chat, messages=messages)

    if fits(chat):
        return chat
    return without(bisect_left(range(len(droppable)), True, key=lambda n: fits(without(n))))
