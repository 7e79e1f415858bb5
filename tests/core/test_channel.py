"""The channel between the scheduler and its own processes, over a real socket pair."""

import socket

import uvloop

from octavo_common.pipes import Pipe
from octavo_scheduler.channel import Channel


def test_the_last_messages_arrive_though_a_send_finds_the_other_end_closed():
    async def received():
        ours, theirs = socket.socketpair()
        messages = []
        channel = Channel(messages.append)
        await channel.open(ours)
        channel.send("never read")
        with theirs:
            for message in ("x" * 100_000, "why it failed"):
                Pipe(theirs).send(message)
        channel.send("too late")
        await channel.closed.wait()
        return messages

    assert uvloop.run(received()) == ["x" * 100_000, "why it failed"]
