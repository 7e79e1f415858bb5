"""Flags, variables and --config, in Octavo's spellings and in vLLM's."""

import json
import os
from importlib import metadata

import pytest
from structlog.testing import capture_logs

from octavo import LLM, Client, Error, cli, launcher
from octavo_common import logs
from octavo_common.errors import FatalError
from tests.support.servers import octavo, serve


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """Gives the options with which `octavo serve` would launch, and the log before that."""

    def parse(*arguments, file=None, **variables):
        launched = {}

        def launch(options, workers):
            launched.update(options, workers=workers)
            raise KeyboardInterrupt

        if file is not None:
            (tmp_path / "c.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            arguments = (*arguments, f"--config={tmp_path}/c.yaml")
        with monkeypatch.context() as patch, capture_logs() as lines:
            patch.setattr(launcher, "launch", launch)
            patch.setattr(logs, "configure", lambda *_: None)
            for name, value in variables.items():
                patch.setenv(name, value)
            cli.run(["serve", *arguments])
        return launched | {"log": lines}

    return parse


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--port 1 --model m -tp 2 -dp 3",
            {"http_port": 1, "model": "m", "tensor_parallel_size": 2, "workers": 3},
        ),
        ("--dtype half --kv-cache-dtype=float", {"dtype": "float16", "kv_cache_dtype": "float32"}),
        (
            "--max-model-len 8k --max_num_batched_tokens=1.5K",
            {"max_model_len": 8000, "max_num_batched_tokens": 1536},
        ),
        ("--tool-call-parser Llama3-JSON", {"tool_call_parser": "llama3_json"}),
        ("m --logprobs_mode raw_logits", {"logprobs_mode": "raw_logits"}),
        ('m --hf-overrides {"a":{"b":[1]}}', {"hf_overrides": {"a": {"b": [1]}}}),
        (
            "--hf_overrides.a.b_c 1e6 --hf-overrides.a.d=yarn --hf-overrides.e+ 1,2 "
            "--hf-overrides.e+=x --default-chat-template-kwargs.f false m",
            {
                "model": "m",
                "hf_overrides": {"a": {"b_c": 1e6, "d": "yarn"}, "e": [1, 2, "x"]},
                "default_chat_template_kwargs": {"f": False},
            },
        ),
        ("m --max-model-len -1", {"max_model_len": "auto"}),
        (
            "m --served-model-name a b c --api-key k l",
            {"model": "m", "served_model_name": list("abc"), "api_key": list("kl")},
        ),
        ("--served-model-name a b --model=m", {"model": "m", "served_model_name": list("ab")}),
        ("--api-key=k --served-model-name=a m", {"model": "m", "api_key": ["k"]}),
        ("--served-model-name a m", {"model": "m", "served_model_name": ["a"]}),
        ("--enable-chunked-prefill --load-format auto --trust_remote_code m", {"model": "m"}),
        ("--enable-log-requests --no-trust-remote-code -pp 1 -pp=1 m", {"model": "m"}),
        (
            "--api-key --a_b --no-enable-prefix-caching",
            {"api_key": ["--a_b"], "enable_prefix_caching": False},
        ),
    ],
)
def test_vllms_spellings(parse, line, expected):
    assert expected.items() <= parse(*line.split()).items()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--pipeline-parallel-size 2", "only as 1"),
        ("-pp 2", "only as 1"),
        ("--max-model-len 8x", "'8x' is not a number of tokens"),
        ("--max-model-len 1", "at least 2"),
        ("--metrics-prefix a-b", "not a metric's name"),
        ("--kv-cache-size lots", "^'lots' is not a size"),
        ("--api-key k l m", "put MODEL first"),
        ("--config=/dev/null --api-key k l", "put MODEL first"),
        ("--model", "needs a value"),
        ("--hf-overrides.a", "needs a value"),
        ("--hf-overrides={} --hf-overrides.a=1", "not both"),
        ("--hf-overrides {a:1}", "^it is not valid JSON"),
        ('--hf-overrides {"a":NaN}', "^it is not valid JSON"),
        ("--override-generation-config [1]", "^it must be a JSON object"),
        ("--tool-call-parser pythonic", "^'pythonic' is not one of auto, hermes, qwen3_xml"),
        ("--log-level loud", "^'loud' is not one of debug, info"),
        ("one --model two", "extra argument"),
    ],
)
def test_bad_flags(parse, line, words):
    with pytest.raises(Exception, match=words):
        parse(*line.split())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tool_call_parser": "pythonic"}, "'pythonic' is not one of auto, hermes"),
        ({"max_num_seqs": 0}, "1"),
        ({"block_size": "wide"}, "valid int"),
        ({"kv_cache_size": "lots"}, "'lots' is not a size"),
        ({"enforce_eager": "perhaps"}, "boolean"),
        ({"step_timeout": float("nan")}, "not a number|less than"),
        ({"log_level": "loud"}, "'loud' is not one of"),
        ({"revision": "a\0b"}, "null character"),
        ({"hf_overrides": {"a": {1}}}, "not JSON serializable"),
        ({"hf_overrides": len}, "not valid JSON"),
        ({"workers": "two"}, "whole number"),
        ({"colour": "red"}, "is not an option"),
    ],
)
def test_llm_gives_the_cause_of_a_bad_option(options, words):
    (name,) = options
    with pytest.raises(Error, match=f"^{name}: .*({words})") as caught:
        LLM(**options)
    assert (caught.value.code, caught.value.field) == ("INVALID_ARGUMENT", name)


def test_a_private_server_gives_the_cause_of_a_bad_variable_or_pair_of_options(monkeypatch):
    with pytest.raises(Error, match="give --kv-cache-size or --num-blocks, not both"):
        LLM(kv_cache_size="1GiB", num_blocks=8)
    monkeypatch.setenv("OCTAVO_DTYPE", "float8")
    with pytest.raises(Error, match=r"^OCTAVO_DTYPE: 'float8' is not one of"):
        LLM()
    with pytest.raises(FatalError, match=r"^OCTAVO_DTYPE: 'float8' is not one of"):
        cli.run(["generate", "one"])


def test_flags_win_over_variables_and_those_over_the_file(parse):
    file = "model: file\nport: 1\ngrpc-port: 1\nmax-num-seqs: 1\nscheduler: tcp://for-workers:1\n"
    options = parse("--port=3", file=file, OCTAVO_HTTP_PORT="2", OCTAVO_GRPC_PORT="2")
    names = ("model", "http_port", "grpc_port", "max_num_seqs")
    assert [options[name] for name in names] == ["file", 3, 2, 1]
    assert parse("--model=flag", file=file, OCTAVO_MODEL="variable")["model"] == "flag"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_type_it(parse, encoding):
    lines = [
        "---", "# a comment", "", "Max_Model_Len: 8K  ", "revision: 0123", "api-key: [012, no]",
        "served-model-name: é b", "dtype: BFloat16", "log-level: DEBUG", "threads:",
        "num-blocks: ~", "load-format:", "tokenizer-mode: null", "enable-log-requests: false",
        "no-enable-prefix-caching: true", "enforce-eager: yes", "enable-chunked-prefill: true",
    ]  # fmt: skip
    expected = {
        "max_model_len": 8192, "revision": "0123", "api_key": ["012", "no"], "dtype": "bfloat16",
        "served_model_name": ["é b"], "log_level": "debug", "threads": None, "num_blocks": None,
        "enable_prefix_caching": False, "enforce_eager": True,
    }  # fmt: skip
    assert expected.items() <= parse(file="\r\n".join(lines).encode(encoding)).items()


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# nothing yet\n", "---\n", "{}"])
def test_an_empty_file_stops_the_start(parse, text):
    with pytest.raises(FatalError, match=r"c\.yaml is empty"):
        parse(file=text)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (
            "\nmax-model-length: 8",
            "line 2: max-model-length: is not an option; did you mean max-model-len",
        ),
        ("port: 1\nhttp-port: 2", "line 2: http-port: is given twice"),
        ("port: eighty", "line 1: port: "),
        ("port: [1, 2]", "takes one value"),
        ("port: {a: 1}", "takes one value"),
        ("hf-overrides: &all {a: *all}", "line 1: hf-overrides: cannot be made into JSON"),
        ("api-key:", "is empty"),
        ("admin-key: []", "is empty"),
        ("port:8000", "must hold lines such as"),
        ("api-key: 'hunter2\n", "line 2: not valid YAML"),
        (b"model: caf\xe9", "not valid YAML"),
    ],
)
def test_a_bad_file_is_named_with_its_line(parse, file, words):
    with pytest.raises(FatalError, match=words) as caught:
        parse(file=file)
    assert "c.yaml" in str(caught.value) and "hunter2" not in str(caught.value)


def test_a_json_option_is_a_mapping_in_a_file_and_json_in_a_variable(parse):
    file = """
hf_overrides:
  rope_scaling: {rope_type: yarn, factor: 4.0}
  rope_theta: 1e6
  name: "1e6"
default-chat-template-kwargs: '{"enable_thinking": false}'
override-generation-config: {temperature: 1}
"""
    options = parse(file=file, OCTAVO_OVERRIDE_GENERATION_CONFIG='{"top_k": 3}')
    rope = {"rope_type": "yarn", "factor": 4.0}
    assert options["hf_overrides"] == {"rope_scaling": rope, "rope_theta": 1e6, "name": "1e6"}
    assert options["default_chat_template_kwargs"] == {"enable_thinking": False}
    assert options["override_generation_config"] == {"top_k": 3}


def test_the_start_logs_no_secret_and_warns_of_a_mistyped_variable(parse):
    flags = ["--admin-key=hunter2", "--otlp-traces-endpoint=http://me:hunter2@localhost:1"]
    starting, warning = parse(*flags, OCTAVO_MAX_SEQS="hunter2", OCTAVO_LINK_SECRET="hunter2")[
        "log"
    ]
    assert (starting["version"], starting["settings"]["block_size"]) == (
        metadata.version("octavo"),
        16,
    )
    assert (warning["variable"], warning["did_you_mean"]) == (
        "OCTAVO_MAX_SEQS",
        "OCTAVO_MAX_NUM_SEQS",
    )
    assert "hunter2" not in json.dumps([starting, warning])


def test_vllms_variable_for_the_key_is_honoured_after_ours(parse):
    assert parse(VLLM_API_KEY="theirs")["api_key"] == ["theirs"]
    assert parse(VLLM_API_KEY="theirs", OCTAVO_API_KEY="ours")["api_key"] == ["ours"]


@pytest.mark.parametrize(
    "name",
    [
        *("OCTAVO_APIKEY", "OCTAVO_API_KEYS", "octavo_api_key", "OCTAVO_API_KYE", "OCTAVO_KEY"),
        *("OCTAVIO_API_KEY", "OCTAVO-API-KEY", "VLLM_APIKEY", "OCTAVO_ADMINKEY", "OCTAVO_TOKEN"),
        *("OCTAVO_KEY_FILE", "OCTAVO_CONFG", "OCTAVO_CONFIG_FILE", "OCTAVO_SSL_CERT"),
        *("OCTAVOAPIKEY", "OCTAVO_TEAMS"),
    ],
)
def test_a_slip_in_a_variable_that_closes_the_server_stops_the_start(parse, name):
    with pytest.raises(FatalError, match=f"{name} is no option") as caught:
        parse(**{name: "hunter2"})
    assert "hunter2" not in str(caught.value)


def test_other_programs_variables_and_harmless_slips_stop_nothing(parse):
    others = ["OPENAI_API_KEY", "LLM_API_KEY", "OLLAMA_API_KEY", "HF_TOKEN", "VLLM_PORT"]
    slips = ["OCTAVO_SERVICE_HOST", "OCTAVO_TOKENISER"]
    _, *warnings = parse(**dict.fromkeys(others + slips, "x"))["log"]
    assert [each["variable"] for each in warnings] == slips


@pytest.mark.parametrize(
    "name",
    ["OCTAVO_API_KEY", "VLLM_API_KEY", "OCTAVO_ADMIN_KEY", "OCTAVO_KEYS_FILE", "OCTAVO_CONFIG"],
)
def test_an_empty_variable_does_not_leave_a_door_open(parse, name):
    with pytest.raises(FatalError, match=f"{name} is empty"):
        parse(**{name: ""})


@pytest.mark.parametrize("flag", ["--api-key=", "--api-key=,", "--admin-key= "])
def test_nor_does_an_empty_flag(parse, flag):
    with pytest.raises(FatalError, match=f"{flag.partition('=')[0]} is empty"):
        parse(flag)


def test_a_variable_has_one_served_name_on_each_line(parse):
    assert parse(OCTAVO_SERVED_MODEL_NAME="a b,c\r\nd\n")["served_model_name"] == ["a b,c", "d"]


@pytest.mark.slow
def test_a_server_from_a_file_with_several_names_and_vllms_prefix(tiny_llama, tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        "served-model-name: ['my, model', b]\nmetrics-prefix: vllm"
    )
    environment = os.environ | {"OCTAVO_CONFIG": str(file), "OCTAVO_MAX_MODEL_LEN": "16"}
    with (
        serve(tiny_llama, env=environment, dtype="half", max_model_len="auto") as server,
        Client(server.address) as client,
    ):
        assert [
            client.generate("one", model=m, max_tokens=1).model for m in ("my, model", "b")
        ] == ["my, model"] * 2
        with pytest.raises(Error, match="has my, model and b, not c"):
            client.generate("one", model="c")
        info, version = client.model_info(), metadata.version("octavo")
        assert (info.served_names, info.root, info.version) == (
            ["my, model", "b"],
            str(tiny_llama),
            version,
        )
        assert info.max_model_len > 16
        listed = json.loads(server.http("/v1/models")[1])["data"]
        assert [(m["id"], m["root"]) for m in listed] == [(n, info.root) for n in info.served_names]
        assert json.loads(server.http("/v1/models/b")[1]) == listed[1]
        assert json.loads(server.http("/version")[1]) == {"version": version}
        assert not octavo(
            "generate", "one", "--max-tokens=1", "--model=b", f"--address={server.address}"
        ).returncode
        samples = {s.name: s for s in server.metrics() if not s.name.startswith("process_")}
        assert all(name.startswith("vllm:") for name in samples)
        assert samples["vllm:kv_cache_usage_perc"].labels == {"model_name": "my, model"}
        assert len(server.process.events("starting")) == 1
