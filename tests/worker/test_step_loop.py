"""The order in which the loop starts steps, takes masks and sends results, with fake ranks."""

from array import array
from types import SimpleNamespace

import pytest

from octavo_common import wire
from octavo_common.protos.worker_pb2 import LateMasks, Step, StepResult, ToWorker
from octavo_worker import step_queue
from octavo_worker.step_loop import run_steps
from octavo_worker.step_queue import StepQueue

FORWARD_SECONDS = 0.004


class Rig:
    """A link, ranks and a clock. A message arrives once the history has the event that it needs."""

    def __init__(self, monkeypatch, inbox, is_done=lambda rig, number: True):
        self.history, self.now, self.sampled_at = [], 1.0, {}
        self._inbox, self._is_done = inbox, is_done
        monkeypatch.setattr(step_queue, "time", SimpleNamespace(monotonic=lambda: self.now))

    def run(self):
        with pytest.raises(EOFError):
            run_steps(self, StepQueue(self, vocab_size=32), step_timeout=100)
        return self.history

    def poll(self):
        self.now += 1e-4
        if self._inbox and self._inbox[0][0] in (None, *self.history):
            return self._inbox.pop(0)[1]
        return None

    def receive(self):
        if not self._inbox:
            raise EOFError
        return self._inbox.pop(0)[1]

    def send(self, message):
        self.history.append(f"sent {message.result.id}")

    def pause(self, step):
        self.history.append(f"forward {step.id}")
        done = self.now + FORWARD_SECONDS
        return lambda: self.now >= done

    def start(self, step):
        if step.id < 0:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        skipped = wire.ints(step.late_samples).tolist()
        self.history.append(f"sampled {step.id}" + (f" without {skipped}" if skipped else ""))
        self.sampled_at[step.id] = self.now
        return SimpleNamespace(
            is_done=lambda: self._is_done(self, step.id), result=lambda: StepResult(id=step.id)
        )

    resume = start


def step(number, late=(), num_samples=5):
    samples = wire.pack_samples([wire.Sample()] * num_samples)
    return ToWorker(step=Step(id=number, samples=samples, late_samples=array("i", late).tobytes()))


def masks(number, *pairs):
    packed = array("i", pairs).tobytes()
    return ToWorker(late_masks=LateMasks(step_id=number, masked_samples=packed, masks=bytes(4)))


def test_a_step_starts_while_the_last_runs_and_a_fault_ends_the_loop(monkeypatch):
    inbox = [(None, step(number)) for number in (1, 2, -1)]
    rig = Rig(monkeypatch, inbox, lambda rig, _: "sampled 2" in rig.history)
    with pytest.raises(RuntimeError, match="CUDA error"):
        rig.run()
    assert rig.history == ["sampled 1", "sampled 2", "sent 1", "sent 2"]


def test_the_earlier_result_is_sent_while_a_step_waits_and_later_steps_wait_too(monkeypatch):
    """Step 1 takes far longer than any wait for masks, as a prompt does on a GPU."""
    inbox = [(None, step(1)), (None, step(2, [0, 3])), (None, step(3))]
    inbox += [("sent 1", masks(2, 3, 0)), ("sent 1", masks(2, 0, 0))]
    history = Rig(monkeypatch, inbox, lambda rig, _: rig.now > 1.05).run()
    expected = "sampled 1, forward 2, sent 1, sampled 2, sent 2, sampled 3, sent 3"
    assert ", ".join(history) == expected


@pytest.mark.parametrize(("late", "num_samples"), [([1], 5), ([1], 41), ([0, 1, 2, 3], 5)])
def test_the_wait_follows_the_rule_and_a_mask_after_it_is_ignored(monkeypatch, late, num_samples):
    inbox = [(None, step(1, late, num_samples)), ("sent 1", masks(1, 1, 0)), (None, step(2))]
    rig = Rig(monkeypatch, inbox)
    assert rig.run() == ["forward 1", f"sampled 1 without {late}", "sent 1", "sampled 2", "sent 2"]
    wait = wire.mask_wait_seconds(FORWARD_SECONDS, len(late), num_samples)
    assert rig.sampled_at[1] == pytest.approx(1 + FORWARD_SECONDS + wait, abs=2.5e-4)


def test_nothing_waits_for_a_mask_that_will_not_come(monkeypatch):
    rig = Rig(monkeypatch, [(None, step(1, [1, 2])), (None, masks(1, 1, wire.NO_MASK, 2, 0))])
    assert rig.run() == ["forward 1", "sampled 1 without [1]", "sent 1"]
    assert rig.sampled_at[1] < 1 + FORWARD_SECONDS
