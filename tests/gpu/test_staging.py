"""A step's arrays on their way to the device, and back."""

import numpy as np
import pytest
import torch

from octavo_common.wire import NO_TOKEN, pending_token
from octavo_worker.device.staging import Staging

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FIRST, SECOND, THIRD = map(pending_token, range(3))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([5, 6], [5, 6]),
        ([FIRST, SECOND, THIRD, 5], [7, 0, 9, 5]),
        ([THIRD, FIRST], [9, 7]),
        ([5, FIRST], [5, 7]),
    ],
)
def test_pending_tokens_become_what_was_sampled_in_any_order(tokens, expected):
    staging = Staging(DEVICE, 64)
    on_host = np.array(tokens, np.int32)
    staged = staging.upload({"tokens": on_host})
    sampled = torch.tensor([7, NO_TOKEN, 9], dtype=torch.int32, device=DEVICE)
    staging.resolve_pending(staged["tokens"], on_host, sampled)
    assert staging.download(staged).arrays()["tokens"].tolist() == expected


def test_a_place_may_change_its_type_and_a_step_may_outgrow_the_buffer():
    staging = Staging(DEVICE, 64)
    for dtype, size in [(np.int32, 4), (np.float32, 4), (np.int32, 40), (np.int32, 4)]:
        arrays = {"a": np.arange(size, dtype=dtype), "b": np.arange(3, dtype=np.int64) + size}
        staged = staging.upload(arrays)
        assert all(staged[name].tolist() == array.tolist() for name, array in arrays.items())
