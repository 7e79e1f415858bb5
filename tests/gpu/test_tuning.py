"""The tuner, under a made-up clock."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from subprocess import PIPE, Popen
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from structlog.testing import capture_logs

from octavo_kernels.interface.backend import KernelMismatchError
from octavo_kernels.interface.cache import AttentionLayer
from octavo_kernels.interface.graphs import ModelShapes, Workload
from octavo_kernels.interface.layers import Projection
from octavo_kernels.triton import backend as backend_module
from octavo_kernels.triton import card, tuning
from octavo_kernels.triton.checks.attention import AttentionCheck
from octavo_kernels.triton.products import Inputs, Product
from octavo_kernels.triton.stopwatch import is_card_shared
from octavo_kernels.triton.tuning_record import TuningRecord
from tests.support import backends
from tests.support.attention import cache_shape
from tests.support.quantized import random_weight
from tests.support.servers import wait_until

pytestmark = pytest.mark.usefixtures("emulated_gpu")

WORKLOAD = Workload([], 0, 16, max_tokens=64, max_samples=64, has_adapters=False)
NARROW, DEEP, TALL = "16x16x512, 2 warps", "8x16x512, 1 warps", "64x32x128, 4 warps"


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    """Every candidate takes 10 seconds, unless `seconds` has its own by (choice, rows) or choice.

    The interpreter passes for a card, so that every size is timed and torch may be chosen.
    """
    clock = SimpleNamespace(seconds={}, timed=[], on_timing=lambda: None)

    def stopwatch(_capture, _products, inputs, choice):
        clock.timed.append((str(choice), inputs.num_tokens))
        clock.on_timing()
        return clock.seconds.get(clock.timed[-1], clock.seconds.get(str(choice), 10))

    monkeypatch.setattr(backend_module, "stopwatch", stopwatch)
    monkeypatch.setattr(tuning, "is_card_shared", lambda _: False)
    monkeypatch.setattr(card.Card, "is_interpreter", False)
    record = TuningRecord.__init__

    def in_own_folder(self, identity):  # and not in a new cache, where all would compile again
        record(self, identity)
        self.file = tmp_path / "tuning" / self.file.name

    monkeypatch.setattr(TuningRecord, "__init__", in_own_folder)
    return clock


def built(deterministic=False, activation="none", weight=None):
    backend = backends.make("triton", dtype=torch.float16, deterministic=deterministic)
    weight = torch.randn(16, 160) if weight is None else weight
    return backend, backend.linear(Projection(weight), activation)


def choices(workload=WORKLOAD, sizes=(1, 64), **settings):
    """What a new worker chooses for those numbers of rows."""
    backend, layer = built(**settings)
    backend.tune(workload)
    return [str(layer.product.choice(size)) for size in sizes]


def record_file(tmp_path):
    (file,) = tmp_path.glob("tuning/*.json")
    return file


def test_each_size_gets_its_fastest_candidate_and_the_next_start_times_nothing(clock):
    clock.seconds = {NARROW: 5, (DEEP, 16): 4, TALL: 3}
    with capture_logs() as logs:
        assert choices(sizes=(1, 8, 9, 16, 17, 64)) == [NARROW, NARROW, DEEP, DEEP, TALL, TALL]
    assert [each.get("progress") for each in logs if "tun" in each["event"]] == ["1 of 1", None]
    clock.timed.clear()
    assert choices() == [NARROW, TALL] and not clock.timed


def test_torch_is_chosen_where_it_is_as_good_but_never_when_deterministic(clock):
    clock.seconds = {NARROW: 5, TALL: 5, ("torch", 1): 5.05, ("torch", 64): 5.5}
    assert choices() == ["torch", TALL]
    clock.timed.clear()
    assert choices(deterministic=True) == [NARROW, TALL] and ("torch", 1) in clock.timed


def test_torch_takes_an_activation_only_in_a_large_step(clock):
    clock.seconds = {"torch": 1}
    chosen = choices(WORKLOAD._replace(max_tokens=257), (256, 257), activation="silu")
    assert chosen[0] != "torch" == chosen[1]


def test_a_candidate_with_one_other_bit_is_rejected_even_if_the_record_has_it(clock, monkeypatch):
    clock.seconds = {NARROW: 5, DEEP: 6}
    assert choices(deterministic=True)[0] == NARROW
    sums = Product.sums

    def one_bit_off(product, inputs, tile):
        result = sums(product, inputs, tile)
        result.view(torch.int32)[3, 5] ^= str(tile) == NARROW
        return result

    monkeypatch.setattr(Product, "sums", one_bit_off)
    with capture_logs() as logs:
        assert choices(deterministic=True)[0] == DEEP
        assert choices(deterministic=True, activation="relu")[0] == DEEP  # which is timed afresh
    rejected = [each["reasons"] for each in logs if "reasons" in each]
    assert rejected == [{NARROW: "its sums have other bits"}] * 2
    assert choices()[0] == NARROW  # where the bits may differ


def test_a_card_on_which_no_tile_keeps_the_bits_of_a_large_batch_is_refused(monkeypatch):
    def off_unless_split(_product, _inputs, tile):
        return torch.tensor([1.0 + 2**-23 * (not tile.splits)])

    monkeypatch.setattr(Product, "sums", off_unless_split)
    settings = {"deterministic": True, "weight": random_weight("awq", 16, 1024)}
    assert "split" in choices(WORKLOAD._replace(max_tokens=256), [256], **settings)[0]
    with pytest.raises(KernelMismatchError, match=r"multiply .* other bits \(.*, 512 rows\)"):
        choices(WORKLOAD._replace(max_tokens=257), **settings)


@pytest.mark.parametrize("kind", [None, "awq"])
def test_the_compared_sums_are_the_products_own_in_float32(kind):
    weight = random_weight(kind, 16, 1024) if kind else torch.randn(16, 1024) / 32
    backend, layer = built(deterministic=True, weight=weight)
    inputs = Inputs(torch.randn(3, 1024).to(backend.device, torch.float16))
    for tile in (layer.product.tiles[0], layer.product.tiles[-1]):
        sums = layer.product.sums(inputs, tile)
        assert sums.half().equal(layer.product(inputs, tile)) and not sums.equal(
            sums.half().float()
        )


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "\0" * len(text),
        lambda text: "[1, 2]",
        lambda text: text.replace("5000000.0", "-1"),
        lambda text: text.replace("5000000.0", "NaN"),
        lambda text: text.replace("5000000.0", '"fast"'),
        lambda text: text.replace("warps", "wasps"),
        lambda text: json.dumps({shape: {"1": {}} for shape in json.loads(text)}),
    ],
)
def test_a_damaged_record_is_timed_again_and_replaced(clock, tmp_path, damage):
    clock.seconds = {NARROW: 5}
    workload = WORKLOAD._replace(max_tokens=1)
    choices(workload)
    file = record_file(tmp_path)
    whole = file.read_text()
    file.write_text(damage(whole))
    assert choices(workload, [1]) == [NARROW] and file.read_text() == whole


def test_a_record_that_cannot_be_saved_stops_nothing(clock, tmp_path):
    (tmp_path / "tuning").touch()
    clock.seconds = {NARROW: 5}
    with capture_logs() as logs:
        assert choices()[0] == NARROW
    assert "the tuning record cannot be saved" in [each["event"] for each in logs]


def test_another_card_or_driver_has_a_record_of_its_own(monkeypatch, tmp_path):
    first = built()[0].card
    for each in (first, first._replace(name="another"), first._replace(driver=1), first):
        monkeypatch.setattr(card, "open_card", lambda _, each=each: each)
        choices(WORKLOAD._replace(max_tokens=1))
    assert len(list(tmp_path.glob("tuning/*.json"))) == 3


def test_timing_stops_within_the_minute_and_the_next_start_goes_on(clock, monkeypatch):
    now = SimpleNamespace(monotonic=lambda: 6 * len(clock.timed))
    monkeypatch.setattr(tuning, "time", now)
    clock.seconds = {NARROW: 5, TALL: 3}
    first = choices()
    assert now.monotonic() <= 60 and first == [NARROW, "torch"]
    while (before := len(clock.timed)) and choices() != [NARROW, TALL]:
        assert 0 < len(clock.timed) - before <= 10
    assert clock.timed.count((NARROW, 1)) == 1


def test_a_wait_for_another_worker_counts_towards_the_minute(clock, monkeypatch):
    waits = []
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    monkeypatch.setattr(TuningRecord, "_take_turn", lambda *_: waits.append(55))
    default = str(built(deterministic=True)[1].product.default(64))
    assert choices(deterministic=True)[1] == default and not clock.timed


@pytest.mark.parametrize("seen", [0, 1])  # before the first size's timings, or after them
def test_timings_beside_another_process_are_used_but_not_kept(clock, monkeypatch, seen):
    looks = count()
    monkeypatch.setattr(tuning, "is_card_shared", lambda _: next(looks) == seen)
    clock.seconds = {DEEP: 5, TALL: 3}
    with capture_logs() as logs:
        assert choices() == [DEEP, TALL]
    assert [each["log_level"] for each in logs if "another process" in each["event"]] == ["warning"]
    clock.timed.clear()
    clock.seconds = {NARROW: 5}
    assert choices() == [NARROW, TALL]
    assert {rows for _, rows in clock.timed} == ({1, 8} if seen else {1})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_busy_process_on_the_card_is_noticed_and_an_idle_one_is_not():
    code = "import torch; x = torch.ones(4096, 4096, device='cuda'); (x @ x).sum().item(); print()"
    code += "; input()\nfor _ in range(20_000): x @ x"
    device = torch.device("cuda")
    with Popen([sys.executable, "-uc", code], stdin=PIPE, stdout=PIPE, bufsize=0) as other:
        try:
            other.stdout.readline()
            assert not any(is_card_shared(device) for _ in range(20))
            other.stdin.write(b"\n")
            wait_until(lambda: all(is_card_shared(device) for _ in range(20)))
        finally:
            other.kill()


def test_tables_are_timed_last():
    backend = backends.make("triton", dtype=torch.float16)
    backend.table(torch.randn(16, 160))
    backend.linear(Projection(torch.randn(16, 160)))
    with capture_logs() as logs:
        backend.tune(WORKLOAD._replace(max_tokens=1, max_samples=1))
    assert ["table" in each["shape"] for each in logs if "progress" in each] == [False, True]


def test_of_workers_that_start_together_one_times_and_the_other_reads(clock, monkeypatch):
    is_timing, is_waiting = Event(), Event()
    acquire = FileLock.acquire

    def announced(lock, timeout):
        if timeout:
            is_waiting.set()
        return acquire(lock, timeout)

    monkeypatch.setattr(FileLock, "acquire", announced)
    # The interpreter cannot run in two threads.
    monkeypatch.setattr(tuning.Tuner, "_is_usable", lambda *_: True)
    clock.seconds = {NARROW: 5, TALL: 3}
    clock.on_timing = lambda: (is_timing.set(), is_waiting.wait(60))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(choices)
        assert is_timing.wait(60)
        assert choices() == first.result() == [NARROW, TALL]
    assert is_waiting.is_set() and len(clock.timed) == len(set(clock.timed))


def test_a_frozen_worker_holds_up_another_only_for_a_while(clock, monkeypatch, tmp_path):
    clock.seconds = {NARROW: 5, TALL: 3}
    choices(WORKLOAD._replace(max_tokens=1))
    file = record_file(tmp_path)
    before = file.read_text()
    monkeypatch.setattr(tuning, "PATIENCE_SECONDS", 0.05)
    with FileLock(file.with_suffix(".lock")):
        assert choices() == [NARROW, TALL] and file.read_text() == before


def test_a_tile_that_does_not_compile_is_left_out(clock, monkeypatch):
    clock.seconds = {NARROW: 5, DEEP: 6}
    sums = Product.sums

    def failing(product, inputs, tile):
        if str(tile) == NARROW:
            raise RuntimeError("PassManager::run failed")
        return sums(product, inputs, tile)

    monkeypatch.setattr(Product, "sums", failing)
    assert choices()[0] == DEEP


@pytest.mark.parametrize("arch", [80, 90])
def test_only_a_small_batch_splits_its_sums_even_as_a_last_resort(monkeypatch, arch):
    monkeypatch.setattr(card, "open_card", lambda _: card.INTERPRETER._replace(arch=arch))
    product = built(weight=random_weight("awq", 16, 1024))[1].product
    assert all(tile.splits for tile in product.candidates(1))
    assert not any(tile.splits for tile in [*product.candidates(257), product.last_resort(257)])


@pytest.mark.parametrize("agree", [True, False])
def test_deterministic_prompts_keep_the_large_tile_only_if_the_card_agrees(monkeypatch, agree):
    monkeypatch.setattr(AttentionCheck, "tiles_agree", lambda _: agree)
    backend = backends.make(
        "triton", dtype=torch.float16, kv_dtype=torch.float16, deterministic=True
    )
    shape = cache_shape(1, 2, 1, 64)
    backend.tune(WORKLOAD._replace(models=[ModelShapes(shape, [AttentionLayer(0, 1.0)], 0)]))
    (kernel,) = backend.kv_cache(shape, 1, 16).kernels.values()
    assert (kernel.tiles.prefill is not None) == agree
