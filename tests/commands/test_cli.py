import pytest

from tests.support.servers import chat, octavo, run


def test_generate_with_a_server_and_with_a_private_one(tiny, tiny_llama):
    expected = tiny.choice(None, chat=chat("one"), ignore_eos=False).text.encode() + b"\n"
    command = ["generate", "one", "--temperature=0", "--max-tokens=8"]
    assert octavo(*command, "--address", tiny.address).stdout == expected
    private = octavo(*command, "--model", tiny_llama, OCTAVO_KV_CACHE_DTYPE="float32")
    assert (private.returncode, private.stdout) == (0, expected)
    assert b"private server" in private.stderr


def test_generate_reports_a_refusal_in_one_line(tiny):
    result = octavo("generate", "one", "--temperature=-1", "--address", tiny.address)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert b"sampling.temperature" in line


def test_a_bad_environment_variable_is_named():
    result = octavo("serve", OCTAVO_GRPC_PORT="tcp://localhost:50051")
    assert result.returncode == 2
    assert b"OCTAVO_GRPC_PORT" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 5000}, "above the model's 1024"),
        ({"max_model_len": 100, "num_blocks": 2}, "holds 32 tokens"),
        ({"chat_template": "/no/such/file"}, "--chat-template"),
    ],
)
def test_serve_says_why_it_cannot_start(tiny_llama, options, message):
    with run("serve", tiny_llama, grpc_port=0, **options) as launcher:
        assert message in launcher.failure()


def test_a_prompt_that_is_not_utf_8():
    assert octavo("generate", "caf\udce9").stderr == b"octavo: an argument is not valid UTF-8\n"


@pytest.mark.parametrize("value", ["inf", "nan"])
def test_a_timeout_must_be_finite(value):
    result = octavo("scheduler", f"--step-timeout={value}")
    assert result.returncode and b"--step-timeout" in result.stderr
