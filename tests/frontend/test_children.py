"""Child processes, their pipes, and the delays before their restarts."""

import os
import signal
import threading

import pytest

from octavo_common.children import Backoff, Child

ECHO = """
from octavo_common import children
pipe, arguments = children.connect()
pipe.send(arguments)
try:
    while True:
        pipe.send(pipe.receive())
except EOFError:
    pipe.send("left in order")
"""


@pytest.fixture
def echo(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    child = Child(["echo"], 1, bytes(1 << 22), env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert child.pipe.receive() == (1, bytes(1 << 22))
    yield child
    child.end()


def test_a_child_answers_until_its_parent_stops_sending(echo):
    echo.pipe.send({"a": 1})
    assert echo.pipe.receive() == {"a": 1}
    echo.pipe.stop_sending()
    assert echo.pipe.receive() == "left in order"
    assert echo.wait() == 0 and echo.end() == 0


def test_a_death_is_seen_even_with_unread_messages_but_a_message_is_no_death(echo):
    closed = threading.Event()
    echo.pipe.when_closed(closed.set)
    echo.pipe.send("read")
    assert echo.pipe.receive() == "read"
    echo.send_signal(signal.SIGSTOP)
    echo.pipe.send("unread")
    assert not closed.wait(0.05)
    assert echo.end() == -signal.SIGKILL and closed.wait(10)
    with pytest.raises(EOFError):
        echo.pipe.receive()


def test_delays_double_up_to_the_longest_and_start_again_after_a_stable_run():
    backoff = Backoff(first=1, longest=5, stable=60)
    assert [backoff.next_delay(run) for run in (0, 0, 59, 0, 0, 61, 0)] == [1, 2, 4, 5, 5, 1, 2]
