"""LoRA adapters on real servers."""

import json
import os
import shutil
from itertools import islice

import pytest

from octavo.connection import bearer
from octavo_common.protos import admin_pb2
from octavo_common.protos import generation_pb2 as pb
from tests.support import adapters, oracle
from tests.support.checkpoints import BOS, edit_json
from tests.support.mock_hub import hub_of, hub_served_by
from tests.support.servers import (
    fails,
    joined,
    octavo,
    random_prompt,
    request,
    run,
    scheduler,
    serve,
    wait_until,
)

PROMPT = random_prompt(40)
ADMIN = [("authorization", "Bearer secret")]
WEIGHTS = "adapter_model.safetensors"
OPTIONS = {"num_blocks": 256, "kv_cache_dtype": "float32"}


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    return [adapters.write(tmp_path_factory.mktemp("lora"), tiny_llama, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def server(tiny_llama, folders):
    settings = {"admin_key": "secret", "api_server_count": 2, "max_loras": 2} | OPTIONS
    with serve(tiny_llama, lora_modules=f"first={folders[0]}", **settings) as started:
        yield started


def load(server, name, path, metadata=ADMIN):
    message = admin_pb2.LoadAdapterRequest(name=name, path=str(path))
    return server.admin.LoadAdapter(message, metadata=metadata, timeout=60)


def unload(server, name, metadata=ADMIN):
    server.admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name=name), metadata=metadata)


def test_a_request_chooses_its_adapter_by_model_over_both_apis(
    server, folders, tiny_llama, tmp_path
):
    expected = oracle.greedy(adapters.merged(tmp_path, tiny_llama, folders[0]), PROMPT, 8)
    reply, base = (server.generate(PROMPT, model=name) for name in ("first", ""))
    assert (reply.model, reply.choices[0].token_ids) == ("first", expected)
    assert base.choices[0].token_ids == oracle.greedy(tiny_llama, PROMPT, 8) != expected
    (listed,) = [a for a in server.api.GetModel(pb.GetModelRequest()).adapters if a.name == "first"]
    assert reply.fingerprint == f"{base.fingerprint}-{listed.digest[:8]}"

    body = {"model": "first", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    answer = json.loads(server.post("/v1/completions", body | {"ignore_eos": True})[2])
    assert (answer["model"], answer["choices"][0]["text"]) == ("first", reply.choices[0].text)
    itself, *others = json.loads(server.http("/v1/models")[1])["data"]
    assert (others[0]["id"], others[0]["root"], others[0]["parent"]) == (
        "first",
        str(folders[0]),
        itself["id"],
    )


def test_one_prompt_under_a_then_b_then_new_weights_named_a_equals_a_cold_run(server, folders):
    answers = []
    for name, folder in zip("aba", folders, strict=True):
        load(server, name, folder)
        prompt = random_prompt(40, 1)
        first, again = (server.generate(prompt, model=name, logprobs=True) for _ in range(2))
        cold = server.generate(prompt, model=name, logprobs=True, cache_salt=str(folder))
        assert first.choices == again.choices == cold.choices
        assert [each.usage.cached_tokens for each in (first, again, cold)] == [0, 32, 0]
        answers.append(first.choices[0].logprobs[0].logprob)
    assert len(set(answers)) == 3
    (worker,) = server.admin.GetStats(admin_pb2.GetStatsRequest(), metadata=ADMIN).workers
    assert worker.adapters == ["b", "a"]


def test_an_open_stream_keeps_its_weights_and_no_bad_adapter_disturbs_it(server, folders, tmp_path):
    folder = shutil.copytree(folders[1], tmp_path / "adapter")
    load(server, "mine", folder)
    settings = {"model": "mine", "max_tokens": 900, "logprobs": True}
    expected = server.choice(PROMPT, **settings)
    stream = server.stream(PROMPT, **settings)
    begun = [next(stream)]
    edit_json(folder / "adapter_config.json", use_dora=True)
    for name, path, words in [
        ("mine", folder, "path: its setting use_dora"),
        ("mine", tmp_path / "missing", "neither a folder"),
        ("mine", "", "neither a folder"),
        ("mine", "/" + "x" * 5000, "path:"),
        ("mine", tmp_path, "has no adapter_config.json"),
        ("", folders[2], "name:"),
        (server.api.GetModel(pb.GetModelRequest()).model, folders[2], "the model itself"),
    ]:
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", words):
            load(server, name, path)
    assert server.choice(PROMPT, model="mine").token_ids == expected.token_ids[:8]
    load(server, "mine", folders[2])
    unload(server, "mine")
    assert joined([*begun, *stream]) == expected
    for call in (lambda: server.generate(PROMPT, model="mine"), lambda: unload(server, "mine")):
        with fails("NOT_FOUND", "MODEL_NOT_FOUND", "mine"):
            call()


def test_only_the_admin_key_may_load_or_unload(server, folders):
    for metadata in (None, [("authorization", "Bearer other")]):
        with fails("UNAUTHENTICATED", "BAD_KEY", "--admin-key"):
            load(server, "theirs", folders[0], metadata)
        with fails("UNAUTHENTICATED", "BAD_KEY", "--admin-key"):
            unload(server, "first", metadata)


def test_every_front_end_knows_an_adapter_once_it_is_loaded(server, folders):
    for index in range(12):
        load(server, f"new {index}", folders[0])
        with server.own_connection() as channel:
            stub = type(server.api)(channel)
            assert stub.Generate(request([5], model=f"new {index}", max_tokens=1)).choices


@pytest.mark.slow
def test_the_commands(server, folders, tmp_path):
    address = "--address", server.address
    admin = *address, "--admin-key", "secret"
    assert b"cli is served" in octavo("load-adapter", "cli", folders[1], *admin).stdout
    answer = "generate", "--model", "cli", "--max-tokens", 4, *address
    assert json.loads(octavo(*answer, "one two", "--json").stdout)["model"] == "cli"
    assert b"cli" in octavo("status", *admin).stdout
    bench = "bench", *address, "--load", "single", "--output-tokens", 2, "--json", "--model"
    assert json.loads(octavo(*bench, "cli").stdout)["model"] == "cli"
    assert b"missing" in octavo(*bench, "missing").stderr

    batch = *answer, "--input", "-", "--output", tmp_path / "answers"
    assert octavo(*batch, stdin=b'"one"').returncode == 0
    assert json.loads((tmp_path / "answers").read_text())["model"] == "cli"
    by_line = "generate", *address, "--input", "-", "--output", tmp_path / "more"
    line = b'{"prompt": "one", "model": "cli", "max_tokens": 2}'
    assert octavo(*by_line, stdin=line).returncode == 0
    load(server, "cli", folders[2])
    assert b"other weights than the adapter cli" in octavo(*by_line, stdin=line).stderr
    assert b"give another --output" in octavo(*batch, stdin=b'"one"\n"two"').stderr
    assert octavo("unload-adapter", "cli", *admin).returncode == 0
    assert b"no adapter cli" in octavo("unload-adapter", "cli", *admin).stderr


@pytest.mark.slow
def test_a_stream_takes_its_adapter_to_a_later_worker_after_the_files_have_gone(
    tiny_llama, folders, tmp_path
):
    folder = shutil.copytree(folders[0], tmp_path / "adapter")
    settings = {"model": "a", "max_tokens": 900, "temperature": 1, "seed": 3, "logprobs": True}
    settings["n"] = 8  # so that it lasts
    options = OPTIONS | {"num_blocks": 512}
    with scheduler(tiny_llama, speculation="off") as server:
        load(server, "a", folder, bearer(server.key))
        shutil.rmtree(folder)
        with server.worker(**options) as first:
            expected = server.choice(PROMPT, **settings)
            stream = server.stream(PROMPT, **settings)
            begun = list(islice(stream, 1))
            first.popen.kill()
        wait_until(lambda: server.stats().num_migrations)
        with server.worker(**options):
            assert joined([*begun, *stream]) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entries", "message"),
    [(["{0}"], "NAME=PATH"), (["a={0}", "a={0}"], "given twice"), (["a={0}/.."], "has no adapter")],
)
def test_a_bad_lora_modules_stops_start_up(tiny_llama, folders, tmp_path, entries, message):
    flags = ["--enable-lora", "--max-lora-rank", 64, "--lora-modules"]
    flags += [entry.format(folders[0]) for entry in entries]
    with run("scheduler", tiny_llama, *flags, worker_bind=f"ipc://{tmp_path}/link") as refused:
        assert message in refused.failure()


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapter_chats_with_its_own_template_and_end_token(server, folders, tmp_path, file):
    folder = shutil.copytree(folders[1], tmp_path / "lora")
    source = "Q: {{ messages[0].content }}{{ eos_token }}"
    config = {"eos_token": "<s>"} | ({"chat_template": source} if file.endswith("json") else {})
    if file.endswith("jinja"):
        (folder / file).write_text(source)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    load(server, "own", folder)
    settings = {"chat": {"messages": [{"role": "user", "content": "one"}]}, "ignore_eos": False}
    settings |= {"return_token_ids": True, "logit_bias": {BOS: 100}}
    own, base = (server.generate(None, model=name, **settings) for name in ("own", ""))
    unload(server, "own")
    spelled = server.api.Detokenize(pb.DetokenizeRequest(token_ids=own.prompt_token_ids)).text
    assert (spelled, own.choices[0].matched_stop) == ("Q: one<s>", "<s>")
    assert base.prompt_token_ids != own.prompt_token_ids and not base.choices[0].matched_stop

    for text, words in ("{% if %}", "syntax error"), ("\n", "is empty"):
        (folder / "chat_template.jinja").write_text(text)
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", words):
            load(server, "own", folder)


def test_an_adapter_on_the_hub_is_checked_before_its_weights_are_downloaded(
    tiny_llama, folders, tmp_path
):
    downloads = []

    class Hub(hub_of(folders[0])):
        def refusal(self):
            if self.path.startswith("/api/"):
                return None
            _, _, name, *_, file = self.path.split("/")
            if self.command == "GET":
                downloads.append(file)
            elif (name, file) in [("huge", WEIGHTS), ("wordy", "adapter_config.json")]:
                return 200, {"Content-Length": 5 << 30}
            return None

        def send_body(self, page):
            is_dora = "/dora/" in self.path
            super().send_body(page.replace(b'dora": false', b'dora":  true') if is_dora else page)

    with (
        hub_served_by(Hub, tmp_path) as variables,
        scheduler(tiny_llama, env=os.environ | variables, admin_key="secret") as server,
    ):
        for name, words in [("huge", "5368709120 bytes"), ("wordy", "config"), ("dora", "dora")]:
            with fails("INVALID_ARGUMENT", "INVALID_FIELD", words):
                load(server, "a", f"owner/{name}")
        assert downloads == ["adapter_config.json"] * 2  # of "huge" and "dora"
        assert load(server, "a", "owner/good").digest == load(server, "b", folders[0]).digest
