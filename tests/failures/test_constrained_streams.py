"""Constrained and tool-calling streams have the same bits, whatever happens around them."""

import pytest

from tests.support.chat_models import constrained_requests
from tests.support.checkpoints import SMOLLM
from tests.support.servers import random_prompt, request, scheduler, wait_until
from tests.support.streams import finish, start

REQUESTS = constrained_requests(8, max_tokens=60)
CROWD = [request(random_prompt(20, i), max_tokens=40) for i in range(8)]


@pytest.fixture(scope="module")
def alone(smollm):
    answers = [finish(start(smollm, [each]))[0] for each in REQUESTS]
    assert sum(bool(choices[0].tool_calls) for choices in answers) == 4
    return answers


def test_in_a_crowd(smollm, alone):
    assert finish(start(smollm, REQUESTS + CROWD))[: len(REQUESTS)] == alone


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_when_preempted_and_through_a_sigkill_of_a_worker_and_of_the_grammars(alone, mode):
    with (
        scheduler(SMOLLM, preemption_mode=mode, max_num_batched_tokens=48) as server,
        server.worker(num_blocks=256) as victim,
    ):
        streams = start(server, REQUESTS)
        stream, messages = streams[1]
        while not any(choice.tool_calls for message in messages for choice in message.choices):
            messages.append(next(stream))
        victim.popen.kill()
        for process in server.children("grammar"):  # and their fork server
            process.kill()
        assert wait_until(lambda: server.stats().num_migrations)
        with server.worker(num_blocks=34):
            assert finish(streams) == alone
            assert finish(start(server, REQUESTS)) == alone
            assert server.stats().num_preemptions > 0 and server.is_idle()
