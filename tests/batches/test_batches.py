"""`octavo generate --input`, and the file of answers that a rerun resumes."""

import json
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from octavo import requests
from octavo.commands.batches import lines
from octavo.commands.batches.answers_file import AnswersFile, request_hash
from octavo_common.errors import FatalError
from octavo_worker.loading.checkpoint import Checkpoint
from tests.support import puppet
from tests.support.batches import files, generate, read, write
from tests.support.servers import octavo, scheduler, wait_until

SAMPLES = Path(__file__).parent / "samples"
GREEDY = ["--temperature=0", "--max-tokens=4"]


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


def resume(out):
    with closing(AnswersFile(out)) as answers:
        answers.begin(answers.answers_to(sample_hashes()).values())


def test_the_stored_sample_resumes_whole(smollm, tmp_path):
    """It was written by version 0.2.0, and must never be regenerated."""
    shutil.copy(SAMPLES / "prompts.jsonl", tmp_path / "in.jsonl")
    shutil.copy(SAMPLES / "answers.jsonl", tmp_path / "out.jsonl")
    done = generate(smollm, tmp_path, "--temperature=0", "--max-tokens=40")
    assert done.returncode == 1 and b"4 of the 5 answers" in done.stderr
    *plain, openais = read(tmp_path / "out.jsonl")
    added = {name: openais.pop(name) for name in ("custom_id", "response", "error")}
    assert [*plain, openais] == read(SAMPLES / "answers.jsonl")
    (call,) = ChatCompletion(**added["response"]["body"]).choices[0].message.tool_calls
    assert (added["custom_id"], added["error"], call.id) == ("time", None, "aCbhTurH0")


def test_a_file_torn_at_any_byte_keeps_every_whole_answer(tmp_path):
    data, out = (SAMPLES / "answers.jsonl").read_bytes(), tmp_path / "out.jsonl"
    first_end = data.index(b"\n")
    for length in [*range(12), *range(first_end - 3, first_end + 14)]:
        for tail in (b"", b"\0\0", b"\r\n"):
            out.write_bytes(data[:length] + tail)
            resume(out)
            assert out.read_bytes() == (data[: first_end + 1] if length >= first_end else b"")


@pytest.mark.parametrize(
    ("line_end", "encoding"), [("\r", "ascii"), ("\r\n", "utf-8-sig"), ("\n\n", "utf-16")]
)
def test_a_file_that_an_editor_has_saved_keeps_its_answers(tmp_path, line_end, encoding):
    text, out = (SAMPLES / "answers.jsonl").read_text(), tmp_path / "out.jsonl"
    out.write_bytes(text.replace("\n", line_end).encode(encoding))
    resume(out)
    assert read(out) == [each for each in read(SAMPLES / "answers.jsonl") if "error" not in each]
    for edited in (text.rstrip() + ",", text.rstrip()[:-1] + ",}"):
        out.write_text(edited)
        with pytest.raises(FatalError, match=r"line 5.*is not JSON"):
            resume(out)


@pytest.mark.parametrize("kind", [float, str])
def test_a_file_that_a_table_tool_has_saved_keeps_its_answers(tmp_path, kind):
    records = [{"error": None} | each for each in read(SAMPLES / "answers.jsonl")]
    out = write(tmp_path / "out.jsonl", [each | {"line": kind(each["line"])} for each in records])
    resume(out)
    assert read(out) == [each for each in records if not each["error"]]


def test_a_last_record_that_is_cut_at_a_brace_is_dropped(tmp_path):
    data, out = (SAMPLES / "answers.jsonl").read_bytes().rstrip(), tmp_path / "out.jsonl"
    for brace in re.compile(b"}.").finditer(data, data.rindex(b"\n")):
        out.write_bytes(data[: brace.start() + 1])
        resume(out)
        assert [record["line"] for record in read(out)] == [1, 2, 4]


def test_two_runs_cannot_share_a_file(tmp_path):
    first = AnswersFile(tmp_path / "out.jsonl")
    with pytest.raises(FatalError, match="another run"):
        AnswersFile(tmp_path / "out.jsonl")
    first.close()


@pytest.mark.parametrize("has_room_for_rewrite", [False, True])
def test_a_failed_write_is_one_line_and_leaves_nothing(tiny, tmp_path, has_room_for_rewrite):
    write(tmp_path / "in.jsonl", ["one"] * 3)
    generate(tiny, tmp_path, *GREEDY)
    before = (tmp_path / "out.jsonl").read_bytes()
    write(tmp_path / "in.jsonl", ["one"] * 5)
    size = len(before) + (20 if has_room_for_rewrite else -20)
    command = [sys.executable, "-B", "-m", "octavo", "generate", "--address", tiny.address]
    with subprocess.Popen([*command, *files(tmp_path), *GREEDY], stderr=subprocess.PIPE) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, size))
        _, complaint = process.communicate(timeout=60)[1].decode().splitlines()
    assert complaint == f"octavo: cannot write {tmp_path / 'out.jsonl'}: File too large"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
    assert (tmp_path / "out.jsonl").read_bytes().startswith(before)
    assert b"3 of the 5 answers" in generate(tiny, tmp_path, *GREEDY).stderr


@contextmanager
def long_and_short_lines(server, folder, *flags, digest=""):
    """A batch whose 30 short lines are done, and whose first line never will be."""
    write(folder / "in.jsonl", [{"prompt": [5], "max_tokens": 1000}, *[{"prompt": [6]}] * 30])
    command = [sys.executable, "-m", "octavo", "generate", "--address", server.address]
    command += ["--input", folder / "in.jsonl", "--max-tokens=1", *flags]
    before = num_answered(server)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process, puppet.connect(server) as worker:
        try:
            wait_until(lambda: server.stats().num_waiting == 31)
            worker.enrol(server, weights_digest=digest)
            worker.answer_until(lambda: num_answered(server) == before + 30, 7)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_finished_work_survives_a_stop(bare, tiny, tiny_llama, tmp_path, stop):
    out, digest = tmp_path / "out.jsonl", Checkpoint(str(tiny_llama), None, {}).digest()
    with long_and_short_lines(bare, tmp_path, "--output", out, digest=digest) as process:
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
def test_a_batch_that_is_stopped_in_an_outage_prints_what_it_has(tiny_llama, tmp_path):
    with (
        scheduler(tiny_llama, shutdown_timeout=0) as server,
        long_and_short_lines(server, tmp_path) as process,
    ):
        server.process.popen.terminate()
        assert b"waiting" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        said, complaint = process.communicate(timeout=60)
    assert [json.loads(line)["line"] for line in said.splitlines()] == list(range(2, 32))
    assert b'"error"' not in said and b"1 of 31 lines to go" in complaint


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
    request = request_of(line)
    if "body" in line:  # HTTP states these defaults
        request.ClearField("n")
        request.chat.ClearField("tool_choice")
        request.chat.ClearField("parallel_tool_calls")
    assert request == clean


def test_openais_completions_are_not_chats_and_keep_their_format():
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 1}}}
    body = {"prompt": "a", "logprobs": 2, "response_format": schema}
    line = {"custom_id": "x", "url": "/v1/completions", "body": body}
    options = {"logprobs": True, "top_logprobs": 2, "max_tokens": 16, "json_schema": {"const": 1}}
    expected = requests.for_prompt("a", options | {"n": 1})
    expected.sampling.SetInParent()
    assert (request_of(line), lines.id_of(line)) == (expected, "x")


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
        ({"prompt": "a", "regex": "a", "guided_regex": "b"}, "twice"),
        ({"prompt": "a", "response_format": {"type": "yaml"}}, "response_format"),
        ({"prompt": "a", "system_promt": "b"}, "did you mean system?"),
        ({"prompt": "a", "sytem": "b"}, "did you mean system?"),
        ({"prompt": "a", "instruction": "b"}, "did you mean system?"),
        ({"prompt": "a", "system": "b", "instructions": "c"}, "second system"),
        ({"prompt": "a", "system": 3}, "must be a string"),
        ({"prompt": [5], "system": "b"}, "needs a chat"),
        ({"custom_id": "x", "system": "b", "body": {"prompt": "a"}}, "belongs in the body"),
        ({"url": "/v1/embeddings", "body": {}}, "/v1/completions"),
        ({"custom_id": "x", "body": {"prompt": "a", "suffix": "b"}}, "suffix"),
    ],
)
def test_a_doubtful_line_is_an_error_that_names_the_cause(line, words):
    assert words in str(request_of(line))


def test_a_system_key_is_a_system_message_under_any_of_its_names(tiny, tmp_path):
    system, user = {"role": "system", "content": "green"}, {"role": "user", "content": "one"}
    values = [
        {"messages": [system, user]},
        {"prompt": "one", "system": "green", "system_id": None},
        {"prompt": "one", "System Prompt": "green", "instructions": ""},
        {"prompt": "one", "system": [{"type": "text", "text": "green"}]},
        {"messages": [user], "instructions": "green"},
        {"messages": [system, user], "systemMessage": "green"},
        {"messages": [system, user], "system": "five"},
        {"messages": [system | {"content": "five"}, system, user]},
        {"prompt": "one", "system": ""},
    ]
    write(tmp_path / "in.jsonl", [each | {"return_token_ids": True} for each in values])
    done = generate(tiny, tmp_path, *GREEDY)
    assert (done.returncode, done.stderr) == (0, b"")
    *same, two, expected, plain = (r["prompt_token_ids"] for r in read(tmp_path / "out.jsonl"))
    assert same == [same[0]] * 6 and two == expected
    assert len(plain) < len(same[0]) < len(two)


def test_a_system_key_fails_a_line_that_is_no_chat(tiny, tiny_gpt2, tmp_path):
    write(tmp_path / "in.jsonl", [{"prompt": "one", "system": "green"}])
    with scheduler(tiny_gpt2) as no_template:
        for done in (generate(tiny, tmp_path, "--raw"), generate(no_template, tmp_path)):
            assert done.returncode == 1 and b"line 1: system: needs a chat" in done.stderr


def test_a_stored_answer_that_ignored_its_system_key_is_kept(tiny, tmp_path):
    write(tmp_path / "in.jsonl", ["one"])
    generate(tiny, tmp_path, *GREEDY)
    write(tmp_path / "in.jsonl", [{"system": "green", "prompt": "one"}])
    hashed = b'[{"prompt":"one","system":"green"},{"max_tokens":4,"temperature":0.0}]'
    stored = read(tmp_path / "out.jsonl")[0] | {"request_hash": sha256(hashed).hexdigest()[:32]}
    del stored["weights"]
    write(tmp_path / "out.jsonl", [stored])
    assert generate(tiny, tmp_path, *GREEDY).returncode == 0
    assert read(tmp_path / "out.jsonl") == [stored]


def test_an_extra_column_gets_one_warning(tiny, tmp_path):
    file = write(tmp_path / "in.jsonl", [{"prompt": "one", "choices": ["a"], "prompt_id": 2}] * 3)
    done = octavo("generate", "--input", file, "--address", tiny.address, *GREEDY)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 3)
    assert [line.split(b"'")[1] for line in done.stderr.splitlines()] == [b"choices", b"prompt_id"]
