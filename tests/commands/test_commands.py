import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import chat, octavo

GREEDY = ["--temperature=0", "--max-tokens=8"]


def answer(server, *turns):
    roles = ["user", "assistant"]
    messages = [{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)]
    return server.choice(None, chat={"messages": messages}, ignore_eos=False).text


def test_chat_remembers_its_turns_until_it_is_reset(tiny):
    done = octavo("chat", "--address", tiny.address, *GREEDY, stdin=b"one\n\ntwo\n/reset\ntwo\n")
    first = answer(tiny, "one")
    expected = [first, answer(tiny, "one", first, "two"), answer(tiny, "two"), ""]
    assert (done.returncode, done.stdout.decode()) == (0, "\n".join(expected))


def test_a_long_chat_forgets_its_oldest_turn(tiny):
    long = "one " * 600
    done = octavo("chat", "--address", tiny.address, *GREEDY, stdin=f"{long}\n{long}\n".encode())
    assert done.stdout.decode() == f"{answer(tiny, long.strip())}\n" * 2
    assert b"forgot" in done.stderr


def test_generate_prints_json(tiny):
    reply = json.loads(
        octavo("generate", "one", "--json", "--address", tiny.address, *GREEDY).stdout
    )
    assert (reply["text"], reply["usage"]["completion_tokens"]) == (answer(tiny, "one"), 8)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_keeps_its_order_and_survives_its_bad_lines(tiny, tmp_path, encoding):
    lines = [
        '{"prompt": "one\u2028é", "max_tokens": 300, "id": "slow"}',
        "",
        '{"prompt": ',
        json.dumps({"messages": chat("two")["messages"]}),
        '{"prompt": "one", "temperature": -1}',
        '{"prompt": "one", "temperture": 1}',
        '"three"',
    ]
    (file := tmp_path / "prompts.jsonl").write_bytes("\r\n".join(lines).encode(encoding))
    done = octavo("generate", "--input", file, "--address", tiny.address, *GREEDY)
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(r["line"], "error" in r) for r in records] == [
        (1, False),
        (3, True),
        (4, False),
        (5, True),
        (6, True),
        (7, False),
    ]
    assert records[0]["id"] == "slow"
    assert [records[2]["text"], records[5]["text"]] == [answer(tiny, "two"), answer(tiny, "three")]
    said = [line.split(b":")[0] for line in done.stderr.splitlines()]
    assert (done.returncode, said) == (1, [b"line 3", b"line 5", b"line 6", b"octavo"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["generate"], "PROMPT"),
        (["generate", "one", "--max-tokens=0"], "--max-tokens"),
        (["generate", "--input=/no/such/file"], "/no/such/file"),
        (["chat", "--address=http://127.0.0.1:1"], "not a URL"),
        (["status", "--address=127.0.0.1:1"], "127.0.0.1:1"),
        (["bench", "--url=http://127.0.0.1:1"], "127.0.0.1:1"),
        (["bench", "--sharegpt=/dev/null"], "has no record"),
        (["bench", "--plot=plot.doc"], ".png"),
        (["genrate"], "genrate"),
    ],
)
def test_an_error_is_one_line(arguments, words):
    done = octavo(*arguments)
    (line,) = done.stderr.decode().splitlines()
    assert done.returncode and words in line


def test_several_lines_can_be_one_prompt(tiny):
    options, expected = ["--address", tiny.address, *GREEDY], answer(tiny, "one\n two") + "\n"
    assert octavo("chat", *options, stdin=b'"""\none\n two"""\n').stdout.decode() == expected
    assert octavo("generate", "-", *options, stdin=b"one\n two").stdout.decode() == expected


@pytest.mark.parametrize("paste", ["\x1b[200~{}\x1b[201~", "{}"], ids=["marked", "unmarked"])
def test_lines_pasted_into_a_chat_are_one_turn(tiny, paste):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "octavo", "chat", "--address", tiny.address, *GREEDY]
    terminal = {"stdin": theirs, "stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **terminal) as process:
        try:
            for keys in (paste.format("one\rtwo\rthree") + "\r", "/exit\r"):
                shown = b""
                while b"\x1b[?2004h" not in shown:  # the editor has asked for marked pastes
                    shown += os.read(ours, 9999)
                os.write(ours, keys.encode())
            said, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    assert said.decode() == answer(tiny, "one\ntwo\nthree") + "\n"


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        (["--version"], ""),
        (["generate", "--help"], ""),
        (["generate", "one", *GREEDY], ""),
        (["generate", "one", "--json", *GREEDY], ""),
        (["generate", "--input=-", *GREEDY], '"one"\n' * 40),
        (["chat", *GREEDY], "one\ntwo\n"),
        (["status"], ""),
        (["status", "--json", "--watch"], ""),
        (["bench", "--load=single", "--requests=1", "--output-tokens=2"], ""),
    ],
    ids=lambda value: " ".join(value[:3]) if isinstance(value, list) else "",
)
def test_a_full_disk_under_standard_output_is_one_line(tiny, arguments, stdin):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "octavo", *arguments],
            input=stdin.encode(),
            stdout=full,
            stderr=subprocess.PIPE,
            env=os.environ | {"OCTAVO_ADDRESS": tiny.address},
            timeout=120,
        )
    said = [line for line in done.stderr.splitlines() if not line.startswith(b"(cut off")]
    assert said == [b"octavo: cannot write to standard output: No space left on device"]
    assert done.returncode == 1


@pytest.mark.parametrize("arguments", [["--version"], ["generate", "one", *GREEDY]])
def test_a_reader_that_has_left_is_no_complaint(tiny, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "octavo", *arguments]
    environment = os.environ | {"OCTAVO_ADDRESS": tiny.address}
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=environment)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")
