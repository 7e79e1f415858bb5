"""A batch waits for a server that has gone away, unless that is of no use."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

import octavo
from tests.support import puppet, servers
from tests.support.batches import files, num_records, read, running, write
from tests.support.servers import free_port, scheduler, wait_until

TRY_AGAIN = 75
ONE_BY_ONE = ["--max-tokens=1", "--concurrency=1"]
WAITING = "waiting for up to 30 minutes"


def with_short_limit(server, folder, *flags):
    """The command, with 2 s as the limit of an outage and as a client's usual patience."""
    code = "import octavo.client as c, octavo.outages as o; "
    code += "o.LIMIT_SECONDS = c._Connection.__init__.__kwdefaults__['retry_for'] = 2; "
    code += "from octavo.cli import main; main()"
    command = [sys.executable, "-c", code, "generate", "--address", server.address]
    return subprocess.Popen([*command, *files(folder), *flags], stderr=subprocess.PIPE, text=True)


def private_scheduler(parent):
    return next(each for each in parent.children() if "scheduler" in each.cmdline())


def test_a_server_that_was_never_reached_fails_at_once(tmp_path):
    write(tmp_path / "in.jsonl", ["one"])
    done = servers.octavo("generate", *files(tmp_path), f"--address=127.0.0.1:{free_port()}")
    (line,) = done.stderr.splitlines()
    assert done.returncode == TRY_AGAIN and b"UNAVAILABLE" in line


def test_a_batch_goes_on_after_each_of_several_outages(bare, tmp_path):
    write(tmp_path / "in.jsonl", [{"prompt": [5]}] * 3)
    with running(tmp_path, "--address", bare.address, *ONE_BY_ONE) as batch:
        for count in (1, 2, 3):
            wait_until(lambda: batch.said().count(WAITING) == count)  # noqa: B023
            with puppet.join(bare) as worker:
                worker.answer(7)
                wait_until(lambda: num_records(tmp_path) == count)  # noqa: B023
        assert batch.wait(60) == 0
        assert batch.said().count("Going on") == 3


def test_an_outage_past_the_limit_stops_the_batch_with_its_own_status(bare, tmp_path):
    write(tmp_path / "in.jsonl", [{"prompt": [5]}] * 3)
    with with_short_limit(bare, tmp_path, *ONE_BY_ONE) as batch:
        with puppet.join(bare) as worker:
            worker.answer(7)
            wait_until(lambda: num_records(tmp_path))
        complaint = batch.communicate(timeout=60)[1]
    assert batch.returncode == TRY_AGAIN
    assert "has no worker that is ready, after" in complaint and "2 of 3 lines to go" in complaint
    assert [record["line"] for record in read(tmp_path / "out.jsonl")] == [1]
    wait_until(bare.is_idle)


@pytest.mark.slow
def test_a_full_queue_is_waited_for_past_any_limit(tiny_llama, tmp_path):
    write(tmp_path / "in.jsonl", [{"prompt": [5]}] * 6)
    with (
        scheduler(tiny_llama, max_queue=1, max_num_seqs=1) as server,
        puppet.join(server) as worker,
        with_short_limit(server, tmp_path, "--max-tokens=1") as batch,
    ):
        with pytest.raises(subprocess.TimeoutExpired):
            batch.wait(7)
        assert 0 < server.num_requests() < 6
        worker.answer_until(lambda: batch.poll() is not None, 7)
        assert (batch.returncode, batch.stderr.read()) == (0, "")
    assert num_records(tmp_path) == 6


@pytest.mark.slow
def test_a_batch_outlasts_two_restarts_of_which_one_is_long(tiny_llama, tmp_path):
    write(tmp_path / "in.jsonl", [{"prompt": [5]}] * 3)
    port = free_port()
    with ExitStack() as stack:
        batch = None
        for count in (1, 2, 3):
            with scheduler(tiny_llama, grpc_port=port) as server, puppet.connect(server) as worker:
                worker.enrol(server)
                flags = "--address", server.address, *ONE_BY_ONE
                batch = batch or stack.enter_context(running(tmp_path, *flags))
                worker.answer(7)
                wait_until(lambda: num_records(tmp_path) == count)  # noqa: B023
                server.process.popen.kill()
            if count < 3:  # or the next scheduler might be up before the batch notices
                wait_until(lambda: batch.said().count(WAITING) == count)  # noqa: B023
            if count == 1:
                with pytest.raises(subprocess.TimeoutExpired):
                    batch.wait(12)
        assert batch.wait(60) == 0
        assert batch.said().count(WAITING) == 2 and "does not answer" in batch.said()


@pytest.mark.slow
def test_a_private_server_that_dies_is_not_waited_for(tiny_llama, tmp_path):
    write(tmp_path / "in.jsonl", ["one"] * 5000)
    with running(tmp_path, "--model", tiny_llama, *ONE_BY_ONE) as batch:
        wait_until(lambda: num_records(tmp_path), 120)
        private_scheduler(psutil.Process(batch.pid)).kill()
        assert batch.wait(20) == TRY_AGAIN
        assert "private server has stopped" in batch.said() and WAITING not in batch.said()


@pytest.mark.slow
def test_an_llm_waits_for_its_queue_and_not_for_a_dead_server(tiny_llama, capsys):
    others = set(psutil.Process().children())
    with octavo.LLM(tiny_llama, max_queue=1, max_num_seqs=1) as llm, ThreadPoolExecutor(1) as pool:
        assert len(llm.generate(["one"] * 6, max_tokens=50, ignore_eos=True)) == 6
        generating = pool.submit(llm.generate, ["one"] * 5000, max_tokens=900, ignore_eos=True)
        wait_until(lambda: re.search(r"[1-9]\d*/5000", capsys.readouterr().err))
        ours = set(psutil.Process().children()) - others
        next(each for each in ours if "scheduler" in each.cmdline()).kill()
        with pytest.raises(octavo.Error, match="private server has stopped") as caught:
            generating.result(30)
    assert caught.value.code == "UNAVAILABLE" and len(caught.value.outcomes) == 5000
