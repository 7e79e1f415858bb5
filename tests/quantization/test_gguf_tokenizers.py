"""The tokenizer in a GGUF file, against the one that it was converted from."""

import inspect
import json
import pickle
import textwrap

import pytest
import transformers
from gguf import TokenType
from structlog.testing import capture_logs

from octavo_common import gguf_header
from octavo_common.errors import FatalError
from octavo_scheduler.frontend.gguf import tokenizer as gguf_tokenizer
from tests.quantization import samples, support
from tests.quantization.gguf_writing import rewrite
from tests.support import checkpoints, oracle

TEXTS = [
    "",
    "one two  three",
    " Leading, trailing \n\n\tand I'LL say it's 1234567.89 ",
    "你好🙂 caf\u00e9 cafe\u0301 <s>x</s><|im_start|>user\nHi<|im_end|><|endoftext|>",
    inspect.getsource(textwrap)[:4000],
]
CHAT = [{"role": "user", "content": "one two"}]


def metadata_of(tokenizer, kind, **keys):
    """As llama.cpp's converter stores a BPE tokenizer."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = tokenizer.added_tokens_decoder
    types = [
        TokenType.NORMAL
        if index not in added
        else TokenType.CONTROL
        if added[index].special
        else TokenType.USER_DEFINED
        for index in range(len(tokens))
    ]
    keys |= {"model": kind, "tokens": tokens, "token_type": types}
    keys["merges"] = [" ".join(pair) for pair in model["merges"]]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def assert_same(ours, theirs):
    ours = pickle.loads(pickle.dumps(ours))  # as another front end gets it
    for text in TEXTS:
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(
            ids, skip_special_tokens=True
        )


@pytest.mark.parametrize(
    ("source", "pre"), [(checkpoints.SMOLLM, "smollm"), (checkpoints.GPT2, "gpt-2")]
)
def test_a_real_byte_level_tokenizer(source, pre):
    theirs = oracle.tokenizer(source)
    assert_same(gguf_tokenizer.build(metadata_of(theirs, "gpt2", pre=pre)), theirs)


def test_qwens_rules_over_a_real_vocabulary():
    theirs = transformers.Qwen2Tokenizer.from_pretrained(checkpoints.GPT2)
    theirs.add_tokens(["<think>"])
    ours = gguf_tokenizer.build(metadata_of(theirs, "gpt2", pre="qwen2"))
    assert_same(ours, theirs)
    assert ours.decode(ours.encode("a<think>"), skip_special_tokens=True) == "a<think>"


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_merges_by_score_as_in_transformers(adds_space):
    words = ["▁", *"onetwhr", "on", "ne", "one", "▁one", "▁t", "wo", "▁two", "tw", "re", "ee"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    vocab = {token: index for index, token in enumerate(tokens)}
    pairs = "o n,n e,o ne,on e,▁ one,▁ t,w o,▁t wo,t w,r e,e e"
    merges = [tuple(pair.split()) for pair in pairs.split(",")]
    theirs = transformers.LlamaTokenizer(
        vocab=vocab, merges=merges, add_bos_token=True, add_prefix_space=adds_space
    )
    keys = {
        "model": "llama",
        "tokens": tokens,
        "scores": [-float(index) for index in range(len(tokens))],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * len(words)],
        "bos_token_id": 1,
        "unknown_token_id": 0,
        "add_space_prefix": adds_space,
    }
    ours = gguf_tokenizer.build({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert_same(ours, theirs)
    assert ours.tokenize(" one two") == ["▁one", "▁two"]


def test_a_converted_tokenizer_and_its_template(tmp_path):
    source = samples.GGUF["qwen2-Q4_0"].write_source(tmp_path)
    metadata = gguf_header.read([samples.FOLDER / "qwen2-Q4_0.gguf"]).metadata
    assert_same(gguf_tokenizer.build(metadata), oracle.tokenizer(source))
    ours, theirs = support.load(samples.FOLDER / "qwen2-Q4_0.gguf"), support.load(source)
    assert ours.tokenizer.render(CHAT) == theirs.tokenizer.render(CHAT)
    assert ours.spec.vocab_size == theirs.spec.vocab_size < len(metadata["tokenizer.ggml.tokens"])


def test_a_file_may_have_a_template_for_tools(tmp_path):
    changes = {
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "tools",
    }
    file = rewrite(samples.FOLDER / "qwen2-Q4_0.gguf", tmp_path / "a.gguf", changes)
    tokenizer = support.load(file).tokenizer
    assert tokenizer.render(CHAT, tools=[{"type": "function"}]) == "tools" != tokenizer.render(CHAT)


def test_the_tokenizer_option_replaces_the_files_but_keeps_a_template_that_it_lacks(
    tmp_path, tiny_llama, tiny_gpt2
):
    changes = {"tokenizer.ggml.pre": "unheard-of", "tokenizer.chat_template": "the file's"}
    file = rewrite(samples.FOLDER / "qwen2-Q4_0.gguf", tmp_path / "a.gguf", changes)
    tokenizer = support.load(file, tokenizer=tiny_llama).tokenizer
    assert tokenizer.encode("one", add_special_tokens=True) == oracle.tokenizer(tiny_llama).encode(
        "one"
    )
    assert tokenizer.render(CHAT) == "<s>user: one two\n"
    assert support.load(file, tokenizer=tiny_gpt2).tokenizer.render(CHAT) == "the file's"
    assert (
        support.load(tiny_llama, tokenizer=tiny_gpt2).tokenizer.render(CHAT) == "<s>user: one two\n"
    )


def test_a_tokenizer_with_another_vocabulary_gets_a_warning(tiny_llama, tiny_gpt2):
    file = samples.FOLDER / "gpt2-Q8_0.gguf"
    cases = [(file, tiny_gpt2, 0), (file, tiny_llama, 1), (tiny_llama, checkpoints.GPT2, 1)]
    for source, tokenizer, count in cases:
        with capture_logs() as logs:
            support.load(source, tokenizer=tokenizer)
        assert sum("another vocabulary" in log["event"] for log in logs) == count


def test_a_tokenizer_that_is_missing_or_is_a_file_is_named(tiny_llama):
    with pytest.raises(FatalError, match="name a tokenizer with --tokenizer"):
        support.load(samples.FOLDER / "awq")
    for wrong in (tiny_llama / "tokenizer.json", tiny_llama / "none"):
        with pytest.raises(FatalError, match=f"--tokenizer {wrong} is neither a folder"):
            support.load(tiny_llama, tokenizer=wrong)
