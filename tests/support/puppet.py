"""A worker on the real protocol whose every step and token the test decides."""

from contextlib import contextmanager

import numpy as np
import zmq

from octavo_common import wire
from octavo_common.protos import worker_pb2 as pb
from tests.support.servers import wait_until


class Puppet:
    def __init__(self, socket):
        self.socket = socket

    def send(self, **message):
        self.socket.send(pb.ToScheduler(**message).SerializeToString())

    def receive(self):
        while (message := pb.ToWorker.FromString(self.socket.recv())).HasField("probe"):
            pass
        return message

    def answer(self, token):
        """Takes the next step, and gives `token` for each of its samples."""
        step = self.receive().step
        samples = np.frombuffer(step.samples, wire.SAMPLE)
        num_logprobs = int((samples["top_logprobs"] + 1).sum())
        result = pb.StepResult(
            id=step.id,
            token_ids=np.full(len(samples), token, "<i4").tobytes(),
            logprob_ids=np.full(num_logprobs, token, "<i4").tobytes(),
            logprobs=np.full(num_logprobs, -1, "<f4").tobytes(),
        )
        self.send(result=result)
        return step

    def say(self, tokens):
        for token in tokens:
            self.answer(token)


@contextmanager
def connect(server):
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(server.worker_address)
        yield Puppet(socket)


@contextmanager
def join(server, num_blocks=256):
    with connect(server) as puppet:
        puppet.send(hello=pb.Hello(protocol_version=wire.PROTOCOL_VERSION, host="puppet"))
        assert puppet.receive().HasField("assignment")
        before = len(server.ready_workers())
        puppet.send(ready=pb.Ready(num_blocks=num_blocks, max_num_batched_tokens=256))
        wait_until(lambda: len(server.ready_workers()) > before)
        yield puppet
    wait_until(lambda: len(server.ready_workers()) == before)
