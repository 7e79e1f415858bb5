"""`octavo generate --input`, and the file of answers that a rerun resumes."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from octavo import requests
from octavo.commands.batches import lines
from octavo.commands.batches.answers_file import AnswersFile, request_hash
from octavo_common.errors import FatalError
from tests.support import puppet
from tests.support.servers import octavo, scheduler, wait_until

SAMPLES = Path(__file__).parent / "batch_samples"
GREEDY = ["--temperature=0", "--max-tokens=4"]


def write(file, values):
    file.write_text("".join(json.dumps(value) + "\n" for value in values))
    return file


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def generate(server, folder, *flags):
    files = ["--input", folder / "in.jsonl", "--output", folder / "out.jsonl"]
    return octavo("generate", "--address", server.address, *files, *flags)


def num_answered(server):
    return server.metric("request_success_total")


def test_a_rerun_does_only_what_is_missing_and_follows_lines_that_moved(tiny, tmp_path):
    out = tmp_path / "out.jsonl"
    write(tmp_path / "in.jsonl", ["one", {"prompt": "two", "top_p": 9}, "one", "three"])
    assert generate(tiny, tmp_path, "--max-tokens=9").returncode == 1
    first = read(out)
    assert [(r["line"], "error" in r) for r in first] == [
        (1, False),
        (2, True),
        (3, False),
        (4, False),
    ]

    out.write_bytes(out.read_bytes()[:-20])
    write(tmp_path / "in.jsonl", ["new", "one", {"prompt": "two", "top_p": 1}, "one", "three"])
    done = generate(tiny, tmp_path, "--max-tokens=9")
    assert done.returncode == 0 and b"2 of the 5 answers" in done.stderr
    second = read(out)
    assert [r["line"] for r in second if "error" not in r] == [1, 2, 3, 4, 5]
    assert [second[1], second[3]] == [first[0] | {"line": 2}, first[2] | {"line": 4}]
    assert second[4]["seed"] != first[3]["seed"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("change", ["line", "flag", "model", "file"])
def test_a_change_is_noticed_and_no_answer_is_lost(tiny, agent, tmp_path, change):
    write(tmp_path / "in.jsonl", ["one", "two"])
    generate(tiny, tmp_path, *GREEDY)
    out, server, flags, words = tmp_path / "out.jsonl", tiny, GREEDY, b"have changed"
    if change == "line":
        write(tmp_path / "in.jsonl", ["one", "three"])
    elif change == "flag":
        flags = [*GREEDY, "--raw"]
    elif change == "model":
        server, words = agent, b"has answers of"
    else:
        out.write_text("my notes")
        words = b"not a record"
    before = out.read_bytes()
    done = generate(server, tmp_path, *flags)
    assert done.returncode == 1 and words in done.stderr
    assert out.read_bytes() == before


def sample_hashes():
    values = read(SAMPLES / "prompts.jsonl")
    flags = {"max_tokens": 40, "temperature": 0.0}
    return {number: request_hash(value, flags) for number, value in enumerate(values, 1)}


def test_the_stored_sample_resumes_whole(smollm, tmp_path):
    """It was written by version 0.2.0, and must never be regenerated."""
    shutil.copy(SAMPLES / "prompts.jsonl", tmp_path / "in.jsonl")
    shutil.copy(SAMPLES / "answers.jsonl", tmp_path / "out.jsonl")
    done = generate(smollm, tmp_path, "--temperature=0", "--max-tokens=40")
    assert done.returncode == 1 and b"4 of the 5 answers" in done.stderr
    assert read(tmp_path / "out.jsonl") == read(SAMPLES / "answers.jsonl")


def test_a_file_torn_at_any_byte_keeps_every_whole_answer(tmp_path):
    data, out = (SAMPLES / "answers.jsonl").read_bytes(), tmp_path / "out.jsonl"
    first_end = data.index(b"\n")
    for length in [*range(12), *range(first_end - 3, first_end + 14)]:
        for tail in (b"", b"\0\0", b"\r\n"):
            out.write_bytes(data[:length] + tail)
            AnswersFile(out, sample_hashes()).close()
            assert out.read_bytes() == (data[: first_end + 1] if length >= first_end else b"")


@pytest.mark.parametrize(
    ("line_end", "encoding"), [("\r", "ascii"), ("\r\n", "utf-8-sig"), ("\n\n", "utf-16")]
)
def test_a_file_that_an_editor_has_saved_keeps_its_answers(tmp_path, line_end, encoding):
    text, out = (SAMPLES / "answers.jsonl").read_text(), tmp_path / "out.jsonl"
    out.write_bytes(text.replace("\n", line_end).encode(encoding))
    AnswersFile(out, sample_hashes()).close()
    assert read(out) == [each for each in read(SAMPLES / "answers.jsonl") if "error" not in each]
    out.write_text(text.rstrip() + ",")
    with pytest.raises(FatalError, match="line 5"):
        AnswersFile(out, sample_hashes())


def test_two_runs_cannot_share_a_file(tmp_path):
    first = AnswersFile(tmp_path / "out.jsonl", {})
    with pytest.raises(FatalError, match="another run"):
        AnswersFile(tmp_path / "out.jsonl", {})
    first.close()


@contextmanager
def long_and_short_lines(server, folder, *flags):
    """A batch whose 30 short lines are done, and whose first line never will be."""
    write(folder / "in.jsonl", [{"prompt": [5], "max_tokens": 1000}, *[{"prompt": [6]}] * 30])
    command = [sys.executable, "-m", "octavo", "generate", "--address", server.address]
    command += ["--input", folder / "in.jsonl", "--max-tokens=1", *flags]
    before = num_answered(server)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process, puppet.connect(server) as worker:
        try:
            wait_until(lambda: server.stats().num_waiting == 31)
            worker.enrol(server)
            worker.answer_until(lambda: num_answered(server) == before + 30, 7)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_finished_work_survives_a_stop(bare, tiny, tmp_path, stop):
    out = tmp_path / "out.jsonl"
    with long_and_short_lines(bare, tmp_path, "--output", out) as process:
        wait_until(lambda: out.read_text().count("\n") == 30)
        process.send_signal(stop)
        assert (b"1 of 31 lines to go" in process.communicate(timeout=60)[1]) == (
            stop == signal.SIGINT
        )
    wait_until(lambda: bare.is_idle() and not bare.stats().workers)
    kept = sorted(read(out), key=lambda record: record["line"])
    assert generate(tiny, tmp_path, "--max-tokens=1").returncode == 0
    assert read(out)[1:] == kept and read(out)[0]["line"] == 1


@pytest.mark.slow
def test_a_batch_stops_when_its_server_does_and_prints_what_it_has(tiny_llama, tmp_path):
    with (
        scheduler(tiny_llama, shutdown_timeout=0) as server,
        long_and_short_lines(server, tmp_path) as process,
    ):
        server.process.popen.terminate()
        said, complaint = process.communicate(timeout=60)
    assert [json.loads(line)["line"] for line in said.splitlines()] == list(range(2, 32))
    assert b'"error"' not in said
    assert process.returncode == 1 and b"1 of 31 lines to go" in complaint


def request_of(line):
    return lines.request_of(line, {}, True, pytest.fail)


@pytest.mark.parametrize(
    "line",
    [
        {"prompt": "a", "max_tokens": "4", "temperature": " 0.5", "ignore_eos": "TRUE"},
        {
            "prompt": "a",
            "max_tokens": 4.0,
            "temperature": 0.5,
            "ignore_eos": 1,
            "seed": "",
            "regex": "",
        },
        {"Prompt": "a", "maxTokens": "4.0", "TEMPERATURE": "5e-1", "Ignore EOS": True},
        {
            "custom_id": "x",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {
                "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
                "max_completion_tokens": 4,
                "temperature": 0.5,
                "ignore_eos": True,
                "user": "me",
                "echo": False,
                "modalities": ["text"],
                "functions": [],
            },
        },
    ],
)
def test_a_line_as_people_write_it_is_the_clean_one(line):
    clean = requests.for_chat("a", {"max_tokens": 4, "temperature": 0.5, "ignore_eos": True})
    assert request_of(line) == clean


def test_openais_completions_are_not_chats_and_keep_their_format():
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 1}}}
    body = {"prompt": "a", "logprobs": 2, "response_format": schema}
    line = {"custom_id": "x", "url": "/v1/completions", "body": body}
    options = {"logprobs": True, "top_logprobs": 2, "max_tokens": 16, "json_schema": {"const": 1}}
    assert (request_of(line), lines.id_of(line)) == (requests.for_prompt("a", options), "x")


def test_a_line_keeps_its_formats_description_and_its_style():
    named = {"name": "n", "description": "One.", "schema": {}}
    line = {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": named}}
    style = {"structured_outputs": {"disable_any_whitespace": True}}
    constraint = request_of(line | style).constraint
    assert json.loads(constraint.json_schema) == {"description": "One."}
    assert constraint.disable_any_whitespace
    assert not request_of({"prompt": "a"} | style).HasField("constraint")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"prompt": "a", "max_token": 4}, "did you mean max_tokens?"),
        ({"prompt": "a", "max_new_tokens": 4}, "did you mean max_tokens?"),
        ({"prompt": "a", "temp": 4}, "did you mean temperature?"),
        ({"prompt": "a", "Prompt": "b"}, "second prompt"),
        ({"prompt": "a", "max_tokens": 4.5}, "whole number"),
        ({"prompt": "a", "temperature": "0,5"}, "must be a number"),
        ({"prompt": "a", "use_beam_search": True}, "would change the answer"),
        ({"prompt": "a", "max_tokens": 1, "max_completion_tokens": 2}, "twice"),
        ({"custom_id": "x", "body": {"prompt": ["a", "b"]}}, "a line of its own"),
        ({"url": "/v1/embeddings", "body": {}}, "/v1/completions"),
        ({"custom_id": "x", "body": {"prompt": "a", "suffix": "b"}}, "suffix"),
    ],
)
def test_a_doubtful_line_is_an_error_that_names_the_cause(line, words):
    assert words in str(request_of(line))


def test_an_extra_column_gets_one_warning(tiny, tmp_path):
    file = write(tmp_path / "in.jsonl", [{"prompt": "one", "choices": ["a"], "prompt_id": 2}] * 3)
    done = octavo("generate", "--input", file, "--address", tiny.address, *GREEDY)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 3)
    assert [line.split(b"'")[1] for line in done.stderr.splitlines()] == [b"choices", b"prompt_id"]
