"""A start on a pseudo-terminal."""

import os
import re
import threading

import pytest

from octavo import Client
from octavo.start_display.story import Story
from octavo_common.progress import Update
from tests.support.mock_hub import hub_of, hub_served_by
from tests.support.servers import wait_until
from tests.support.terminal import on_terminal

OCTAVO = ("-m", "octavo")
LISTENING = r"Listening on http://127\.0\.0\.1:\d+, and for gRPC on (127\.0\.0\.1:\d+)\."


def beginnings(lines):
    return [re.split(r":|\.|  ", line)[0] for line in lines]


def test_serve_downloads_and_loads_with_one_bar_for_each(tiny_llama, tmp_path):
    may_send_weights = threading.Event()

    class Hub(hub_of(tiny_llama)):
        def send_body(self, page):
            if self.path.endswith(".safetensors"):
                may_send_weights.wait(240)
            self.wfile.write(page)

    command = [*OCTAVO, "serve", "some/model", "--workers=2", "--num-blocks=64"]
    with (
        hub_served_by(Hub, tmp_path) as hub,
        on_terminal(*command, OCTAVO_THREAD="1", **hub) as terminal,
    ):
        try:
            terminal.await_line(r"^Downloading +\d\d?% .* of \d{3}kB")
        finally:
            may_send_weights.set()
        address = terminal.await_line(f"^Ready. {LISTENING}$")[1]
        heading, warning, *lines = terminal.screen()
        assert heading.endswith(": starting some/model on 2 workers")
        assert "ignoring an unknown variable" in warning
        expected = ["Back end", "Downloading", "KV cache", "Loading the weights", "Ready"]
        assert sorted(beginnings(lines)) == expected and lines[-1].startswith("Ready")
        assert all("100%" in line and len(line) < 80 for line in lines if "%" in line)
        assert "block_size" not in terminal.written()
        with Client(address) as client:
            client.generate("one", max_tokens=1)
        terminal.await_line("request ended")


def test_a_scheduler_and_a_worker_each_say_where_they_serve(tiny_llama):
    with on_terminal(*OCTAVO, "scheduler", tiny_llama, "--worker-bind=tcp://127.0.0.1:*") as first:
        address = first.await_line(rf"^{LISTENING} Workers join at (\S+)\.$")[2]
        assert len(first.screen()) == 2
        flags = [f"--scheduler={address}", "--num-blocks=4"]
        with on_terminal(*OCTAVO, "worker", *flags, TERM="dumb") as second:
            second.await_line(f"^Ready. Serving {tiny_llama} for that scheduler")
            assert second.screen()[0].endswith(f"a worker for the scheduler at {address}")
            expected = ["Back end", "Loading the weights", "KV cache", "Ready"]
            assert beginnings(second.screen()[1:]) == expected
            assert not re.search("\x1b|\r[^\n]", second.written())
            first.await_line("worker joined")


@pytest.mark.parametrize("how", ["generate", "LLM"])
def test_a_private_server_is_ready_before_its_answer(tiny_llama, how):
    program = (
        f"import octavo; llm = octavo.LLM({str(tiny_llama)!r});"
        "print(llm.generate('one', max_tokens=1, progress=False)[0].usage)"
    )
    generate = [*OCTAVO, "generate", "one", "--max-tokens=1", "--json", "--model", tiny_llama]
    command = generate if how == "generate" else ["-c", program]
    with on_terminal(*command, OCTAVO_NUM_BLOCKS="4") as terminal:
        assert terminal.exit_status() == 0
    heading, *lines, ready, answer = terminal.screen()
    assert "starting a private server" in heading and "completion_tokens" in answer
    assert beginnings(lines) == ["Back end", "Loading the weights", "KV cache", "Context length"]
    assert re.match(r"Ready\. The private server listens on 127\.0\.0\.1:\d+", ready)


def test_a_failure_stands_alone_and_the_level_debug_keeps_the_log():
    with on_terminal(*OCTAVO, "serve", "/no/such/model") as terminal:
        assert terminal.exit_status() == 1
    assert terminal.screen()[1:] == ["octavo: the model folder /no/such/model does not exist"]
    with on_terminal(*OCTAVO, "serve", "/no/such/model", "--log-level=debug") as terminal:
        assert "starting" in terminal.await_line(".*block_size")[0]


@pytest.mark.slow
def test_a_gpu_workers_kernels_and_graphs_are_shown(bare, tmp_path):
    command = ["-m", "tests.support.emulation", "python", *OCTAVO, "worker", "--backend=triton"]
    flags = [f"--scheduler={bare.worker_address}", "--num-blocks=64"]
    caches = {"TRITON_CACHE_DIR": str(tmp_path)}
    with on_terminal(*command, *flags, TRITON_INTERPRET="1", **caches) as terminal:
        terminal.await_line("^Ready")
        for title in ("Tuning and compiling kernels", "Capturing graphs"):
            assert re.search(rf"{title} +\d\d?%", terminal.written())
            assert beginnings(terminal.screen()).count(title) == 1
    wait_until(lambda: not bare.stats().workers)


def test_workers_share_a_bar_and_one_that_fails_or_dies_gets_no_line():
    story = Story(is_ascii=True)

    def hear(task, done, pid=None, **rest):
        update = Update(task, "Loading", done, 10, **rest)
        return list(story.hear({"sender": pid or os.getpid(), "update": update}, 60))

    assert hear("a", 10, state="finished") + hear("b", 5) == []
    assert re.fullmatch(r"Loading +75% \|#+.*", story.status(60)) and len(story.status(60)) == 60
    hear("b", 6, state="failed")
    assert list(story.ended_bars(60)) == []
    hear("c", 1, pid=2**22 + 1)  # above any process's id
    assert story.status(60).startswith("Starting...") and list(story.ended_bars(60)) == []
