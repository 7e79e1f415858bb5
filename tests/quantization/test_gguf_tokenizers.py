"""The tokenizer in a GGUF file, against the one that it was converted from."""

import pickle
import shutil
from pathlib import Path

import mistral_common
import pytest
import sentencepiece
import transformers
from tokenizers import normalizers

from octavo_common import gguf_header
from octavo_common.errors import FatalError
from octavo_common.protos.generation_pb2 import Chat, Constraint
from octavo_scheduler.frontend.chat.conversation import conversation_of
from octavo_scheduler.frontend.gguf import tokenizer as gguf_tokenizer
from tests.quantization import samples, support
from tests.quantization.gguf_writing import metadata_of, rewrite
from tests.support import chat_models, checkpoints, oracle, texts

TEXTS = [*texts.varied(), " <s>x</s> y<|im_start|>user\nHi<|im_end|><|endoftext|>"]
CHAT = [{"role": "user", "content": "one two"}]


def rendered(served, **fields):
    return served.chat_templates.own.render(
        conversation_of(Chat(messages=CHAT, **fields), Constraint())
    )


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


@pytest.mark.parametrize("style", ["llama 2", "mistral", "no prefix"])
def test_sentencepiece_merges_by_score_and_puts_spaces_as_tokenizer_json_does(style):
    adds_space = style != "no prefix"
    words = ["▁", *"onetwhr", "on", "ne", "one", "▁one", "▁t", "wo", "▁two", "tw", "re", "ee"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    vocab = {token: index for index, token in enumerate(tokens)}
    pairs = "o n,n e,o ne,on e,▁ one,▁ t,w o,▁t wo,t w,r e,e e"
    merges = [tuple(pair.split()) for pair in pairs.split(",")]
    theirs = transformers.LlamaTokenizer(
        vocab=vocab, merges=merges, add_bos_token=True, add_prefix_space=adds_space
    )
    if style == "llama 2":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        theirs.backend_tokenizer.normalizer = normalizers.Sequence(steps)
        theirs.backend_tokenizer.pre_tokenizer = None
    keys = {
        "model": "llama",
        "tokens": tokens,
        "scores": [-float(index) for index in range(len(tokens))],
        "token_type": [2, 3, 3, *[6] * 256, *[1] * len(words)],
        "bos_token_id": 1,
        "unknown_token_id": 0,
        "add_space_prefix": adds_space,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if style == "mistral":
        metadata["tokenizer.chat_template"] = "{{ bos_token }} [INST] "
    ours = gguf_tokenizer.build(metadata)
    assert_same(ours, theirs)
    assert ours.tokenize(" one two")[-2:] == ["▁one", "▁two"]


def test_a_real_sentencepiece_vocabulary():
    file = Path(mistral_common.__file__).parent / "data/tokenizer.model.v1"
    theirs = sentencepiece.SentencePieceProcessor(str(file))
    ids = range(theirs.vocab_size())
    keys = {
        "model": "llama",
        "tokens": [theirs.id_to_piece(each) for each in ids],
        "scores": [theirs.get_score(each) for each in ids],
        "token_type": [2, 3, 3, *(6 if theirs.is_byte(each) else 1 for each in ids[3:])],
        "bos_token_id": 1,
    }
    ours = gguf_tokenizer.build({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for text in texts.varied():
        assert ours.encode(text) == theirs.encode(text, add_bos=True), text


def test_a_converted_tokenizer_and_its_template(tmp_path):
    source = samples.GGUF["qwen2-Q4_0"].write_source(tmp_path)
    transformers.Qwen2Tokenizer.from_pretrained(source).save_pretrained(source)  # Qwen's rules
    metadata = gguf_header.read([samples.FOLDER / "qwen2-Q4_0.gguf"]).metadata
    assert_same(gguf_tokenizer.build(metadata), oracle.tokenizer(source))
    ours, theirs = support.load(samples.FOLDER / "qwen2-Q4_0.gguf"), support.load(source)
    assert rendered(ours) == rendered(theirs)
    assert ours.spec.vocab_size == theirs.spec.vocab_size < len(metadata["tokenizer.ggml.tokens"])


def test_a_file_may_have_a_template_for_tools(tmp_path):
    changes = {
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "Use " + chat_models.FAMILIES["hermes"][0],
    }
    file = rewrite(samples.FOLDER / "qwen2-Q4_0.gguf", tmp_path / "a.gguf", changes)
    served = support.load(file)
    assert rendered(served, tools=[{"name": "now"}]).startswith("Use <|turn|>tools")
    assert rendered(served).startswith("<s>user: one two")


def test_the_tokenizer_option_replaces_the_files_but_keeps_a_template_that_it_lacks(tmp_path):
    source = samples.GGUF["qwen2-Q4_0"].write_source(tmp_path / "source")
    changes = {
        "tokenizer.ggml.pre": "unheard-of",
        "tokenizer.chat_template": "Own {{ messages[0].content }}",
    }
    file = rewrite(samples.FOLDER / "qwen2-Q4_0.gguf", tmp_path / "a.gguf", changes)
    served = support.load(file, tokenizer=source)
    expected = oracle.tokenizer(source).encode("one")
    assert served.tokenizer.encode("one", add_special_tokens=True) == expected
    assert rendered(served) == "<s>user: one two\nassistant:"
    bare = shutil.copytree(source, tmp_path / "bare")
    (bare / "chat_template.jinja").unlink()
    assert rendered(support.load(file, tokenizer=bare)) == "Own one two"
    assert rendered(support.load(source, tokenizer=bare)) == rendered(served)


def test_a_tokenizer_of_another_vocabulary_than_the_files_is_refused(tiny_llama):
    with pytest.raises(FatalError, match="another vocabulary than the model: its token 3 is"):
        support.load(samples.FOLDER / "gpt2-Q8_0.gguf", tokenizer=tiny_llama)


def test_a_tokenizer_that_is_missing_or_is_a_file_is_named(tiny_llama):
    with pytest.raises(FatalError, match="name a tokenizer with --tokenizer"):
        support.load(samples.FOLDER / "awq")
    for wrong in (tiny_llama / "tokenizer.json", tiny_llama / "none"):
        with pytest.raises(FatalError, match=f"--tokenizer {wrong} is neither a folder"):
            support.load(tiny_llama, tokenizer=wrong)
