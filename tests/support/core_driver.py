"""Drives an in-process worker with the real scheduling core."""

from array import array
from collections import defaultdict, deque
from dataclasses import replace

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step, ToWorker
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.engine.fleet import handshake
from octavo_scheduler.outputs import Failure, unpack_logprobs
from octavo_scheduler.transitions import Admitted


class CoreDriver:
    """The base class of `in_process.Worker`, which provides the ranks and their settings."""

    def run(self, requests, budget=100, steps_in_flight=2, max_num_seqs=8):
        """Each step is started before the result of the one before it is read."""
        started, answers = deque(), defaultdict(lambda: ([], []))
        self.logprobs = []  # every generated token's pairs, in the order in which they came
        core = Scheduler()
        limits = handshake.limits(self._scheduler, self.assignment, self.ready)
        own = {"steps_in_flight": steps_in_flight, "max_num_seqs": max_num_seqs}
        core.add_worker("w", replace(limits, max_num_batched_tokens=budget, **own))
        for index, (prompt, settings) in enumerate(requests):
            settings = replace(settings, positions=self.served.positions)
            core.add(index, prompt, settings, [index] * settings.n)
        self.cached_tokens = []
        while core.requests:
            for _, step in core.plan():
                started.append(self.ranks.start(step.message()))
            core.apply("w", started.popleft().result())
            outputs = core.outputs.take()
            for index, token in enumerate(outputs.token_ids):
                tokens, logprobs = answers[outputs.streams[index]]
                tokens.append(token)
                if requests[outputs.streams[index]][1].logprobs:
                    self.logprobs.append(unpack_logprobs(outputs.details[index].logprobs))
                    logprobs.append(self.logprobs[-1][0][1])
            for event in outputs.events:
                if isinstance(event, Failure):
                    answers[event.request_id][0].append(wire.NO_TOKEN)
                elif isinstance(event, Admitted):
                    self.cached_tokens.append(event.cached_tokens)
        released = array("i", core.workers["w"].batch.released)
        self.ranks.start(ToWorker(step=Step(released=released.tobytes())))
        self.counts = core.counts
        return [answers[index] for index in range(len(requests))]
