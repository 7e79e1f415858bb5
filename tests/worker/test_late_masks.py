"""A real worker takes masks after their step, and skips the samples whose masks do not come."""

import numpy as np
import pytest

from octavo_common import wire
from octavo_common.protos.worker_pb2 import LateMasks, Step, ToWorker
from tests.support import backends, families, in_process
from tests.support.checkpoints import VOCAB_SIZE

PROMPTS = [[5, 6], [7], [8, 9, 10]]
ALLOWED = [(20, 21, 22), (30, 31), (40, 41, 42, 43)]  # few, so that the penalties choose


def ints(values):
    return np.array(values, np.int32).tobytes()


def mask(sequence):
    bits = np.isin(np.arange(32 * wire.mask_words(VOCAB_SIZE)), ALLOWED[sequence])
    return np.packbits(bits, bitorder="little").tobytes()


class Steps:
    """Steps for three sequences with heavy penalties. Sequence `s` has only block `s`."""

    def __init__(self, worker):
        self._loop, self._count = worker.ranks, 0

    def start(self, chunks, late=()):
        """`chunks` has each sequence's (tokens, end). Samples not in `late` bring their masks."""
        sequences = list(chunks)
        lengths = [len(tokens) for tokens, _ in chunks.values()]
        rows = np.cumsum(lengths) - 1
        early = [index for index, sequence in enumerate(sequences) if sequence not in late]
        step = Step(
            id=self._count,
            token_ids=b"".join(ints(tokens) for tokens, _ in chunks.values()),
            query_lens=ints(lengths),
            context_lens=ints([end for _, end in chunks.values()]),
            sequence_ids=ints(sequences),
            written_blocks=ints(sequences),
            samples=wire.pack_samples(
                wire.Sample(row=row, sequence_id=sequence, top_logprobs=0)
                for row, sequence in zip(rows, sequences, strict=True)
            ),
            masked_samples=ints([(sample, own) for own, sample in enumerate(early)]),
            masks=b"".join(mask(sequences[sample]) for sample in early),
            late_samples=ints([sequences.index(each) for each in late]),
        )
        for sequence in sequences if not self._count else ():
            step.new_tables.add(sequence_id=sequence)
            edits = step.new_logit_edits.add(sequence_ids=ints([sequence]), outputs=[b""])
            edits.prompt, edits.repetition_penalty, edits.frequency_penalty = ints([0]), 1, 50
            # A bias makes the token of a sample with no mask one that a count would affect.
            edits.bias_ids, edits.bias_values = (
                ints(ALLOWED[sequence][:1]),
                np.float32(25).tobytes(),
            )
        step.released = ints([] if self._count else sequences)
        self._count += 1
        return self._loop.start(ToWorker(step=step))

    def prefill(self, late=()):
        return self.start({s: (prompt, len(prompt)) for s, prompt in enumerate(PROMPTS)}, late)

    def decode(self, late=()):
        """The next step, whose tokens are all pending."""
        ends = [len(prompt) + self._count for prompt in PROMPTS]
        return self.start({s: ([wire.pending_token(s)], e) for s, e in enumerate(ends)}, late)

    def send_mask(self, step_id, sequence):
        late = LateMasks(step_id=step_id, masked_samples=ints([sequence, 0]), masks=mask(sequence))
        self._loop.start(ToWorker(late_masks=late))


def answers(started):
    """[steps, samples]: tokens and their logprobs."""
    results = [each.result() for each in started]
    columns = [(wire.ints(r.token_ids), wire.floats(r.logprobs)) for r in results]
    return np.array([np.stack(each, axis=1) for each in columns])


def assert_late_masks_change_nothing(worker):
    steps = Steps(worker)
    expected = answers([steps.prefill(), steps.decode(), steps.decode()])
    assert all(set(expected[:, s, 0]) <= set(allowed) for s, allowed in enumerate(ALLOWED))

    steps = Steps(worker)
    started = [steps.prefill(late=[1]), steps.decode(late=[0, 2]), steps.decode(late=[1])]
    for step_id, sequence in [(2, 1), (1, 2), (0, 1), (0, 1), (1, 0)]:
        steps.send_mask(step_id, sequence)
    assert (answers(started) == expected).all()
    assert not any(each.result().skipped_samples for each in started)

    # Sequence 1 is skipped, its pending token is computed anyway, and then it starts again.
    steps = Steps(worker)
    started = [steps.prefill(late=[1]), steps.decode(late=[1]), steps.decode(late=[1])]
    assert (answers(started)[:, ::2] == expected[:, ::2]).all()
    assert [each.result().skipped_samples for each in started] == [ints([1])] * 3
    again = [steps.start({1: (PROMPTS[1], 1)})]
    again += [steps.start({1: ([wire.pending_token(0)], end)}) for end in (2, 3)]
    assert answers(again)[:, 0] == pytest.approx(expected[:, 1], abs=1e-4)
    assert expected[0, 1, 0] == ALLOWED[1][0] != expected[1, 1, 0]


@pytest.mark.usefixtures("emulated_gpu")
@pytest.mark.parametrize("name", [backends.CPU[0], "reference", backends.SLOW_TRITON])
def test_late_masks_give_the_same_bits_and_a_skip_leaves_no_trace(tiny_llama, name):
    worker = in_process.Worker(tiny_llama, **backends.options(name))
    assert_late_masks_change_nothing(worker)


def test_two_ranks_take_late_masks_and_equal_transformers(tiny_llama):
    with in_process.two_ranks(threads=1) as ranks:
        families.assert_equals_transformers(tiny_llama, ranks=ranks)
        worker = in_process.Worker(tiny_llama, ranks=ranks)
        assert_late_masks_change_nothing(worker)
        # A new scheduler may come while a step waits for its masks.
        Steps(worker).prefill(late=[1])
        families.assert_equals_transformers(tiny_llama, ranks=ranks)
