"""The scheduler's arrays of tokens, on their way into each choice's stream."""

import sys
from array import array

from hypothesis import given
from hypothesis import strategies as st

from octavo_scheduler.frontend.output.streams import Stream, StreamTable
from octavo_scheduler.messages import Tokens
from octavo_scheduler.outputs import NO_DETAILS, TokenDetails


def tokens(numbers, ids, details=()):
    return Tokens(array("i", numbers).tobytes(), array("i", ids).tobytes(), dict(details))


def recording(seen):
    """A stream that adds (token, details) to `seen` for each token that it takes."""

    def take(details):
        seen.extend((token, NO_DETAILS) for token in stream.ids[:-1])
        seen.extend((token, details) for token in stream.ids[-1:])
        stream.ids, stream.is_watched = array("i"), False

    stream = Stream(take)
    return stream


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=8), max_size=3))
def test_each_stream_gets_its_tokens_in_order_and_each_token_its_own_details(messages):
    table, seen, expected = StreamTable(), [[], [], []], [[], [], []]
    streams = list(map(recording, seen))
    numbers = table.add("request", streams)
    for message in messages:
        details = {i: TokenDetails(num_drafted=i + 1) for i, (_, has) in enumerate(message) if has}
        for index, (choice, _) in enumerate(message):
            expected[choice].append((index, details.get(index, NO_DETAILS)))
        targets = [numbers[choice] for choice, _ in message]
        table.deliver(tokens(targets, range(len(message)), reversed(details.items())))
    for stream in streams:
        stream.notify(NO_DETAILS)
    assert seen == expected


def test_the_python_that_runs_does_not_grow_with_the_number_of_tokens():
    def num_lines(count):
        table, lines = StreamTable(), []
        message = tokens(table.add("request", [recording([]) for _ in range(2)]), [5, 5])
        table.deliver(message)  # which ends the watch

        def trace(frame, event, _):
            lines.append(event)
            return trace

        message = Tokens(message.streams * count, message.ids * count, {})
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            table.deliver(message)
        finally:
            sys.settrace(earlier)
        return len(lines)

    assert num_lines(1) == num_lines(100)


def test_a_number_is_reused_only_after_its_request_has_ended():
    table, old, new = StreamTable(), [], []
    first = table.add("old", [closed := recording(old)])
    closed.close()
    assert table.add("other", [recording([])]) != first
    table.deliver(tokens(first, [5]))
    table.remove("old")
    assert table.add("new", [recording(new)]) == first
    table.deliver(tokens(first, [6]))
    assert (old, new) == ([], [(6, NO_DETAILS)])
