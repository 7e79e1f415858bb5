"""A folder's tokenizer, against the library that its files were written for."""

import json
import pickle
import shutil
from functools import cache
from pathlib import Path

import mistral_common
import pytest
import sentencepiece
import tokenizers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import normalizers, pre_tokenizers
from transformers import TokenizersBackend
from transformers.integrations.mistral.tokenizer import MistralConverter

from octavo_common.errors import FatalError
from octavo_scheduler.frontend.gguf import tokenizer as gguf_tokenizer
from octavo_scheduler.frontend.text import tokenizer_files
from octavo_scheduler.frontend.text.escaping import Escaper
from octavo_scheduler.frontend.text.tokenizer import Tokenizer
from tests.quantization.gguf_writing import metadata_of
from tests.quantization.support import load
from tests.support import checkpoints, oracle, texts
from tests.support.checkpoints import edit_json
from tests.support.frontend import Frontend

MISTRAL_FILES = Path(mistral_common.__file__).parent / "data"
LLAMAS_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL_TOKENS = [
    {"rank": rank, "token_str": name, "is_control": True}
    for rank, name in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])
]
TEXTS = texts.varied()


def read(folder):
    """As a second front end gets it."""
    return pickle.loads(pickle.dumps(Tokenizer(tokenizer_files.read(folder))))


def assert_as_written(ours, source):
    theirs = oracle.tokenizer_json(source)
    added = [each.content for each in theirs.get_added_tokens_decoder().values()]
    for text in [*TEXTS, *(f"one {each} two{each}{each}\nthree" for each in added)]:
        for adds in (True, False):
            expected = theirs.encode(text, add_special_tokens=adds).ids
            assert ours.encode(text, add_special_tokens=adds) == expected, text


@pytest.mark.parametrize("source", [checkpoints.SMOLLM, checkpoints.GPT2])
def test_a_real_tokenizer_json_is_used_as_written(source):
    assert_as_written(load(source).tokenizer, source)


def test_prompts_and_chats_get_the_files_ids():
    served, theirs = Frontend(checkpoints.SMOLLM), oracle.tokenizer(checkpoints.SMOLLM)
    assert served.prompt_ids("Total:\n\n42") == [17647, 42, 1116, 36, 34]
    for text in TEXTS[1:20]:
        assert served.prompt_ids(text) == theirs.encode(text)
        messages = [{"role": "user", "content": text}]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)
        assert served.prompt_ids(chat={"messages": messages}) == expected["input_ids"]


@pytest.mark.parametrize("kind", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "Own"])
def test_the_config_does_not_change_the_files_ids(tiny_gpt2, tmp_path, kind):
    folder = shutil.copytree(tiny_gpt2, tmp_path / "model")
    written = oracle.tokenizer_json(folder)
    written.normalizer = normalizers.Lowercase()
    written.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("e", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=True)]
    )
    written.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class=kind,
        add_bos_token=True,
        add_prefix_space=False,
        split_special_tokens=True,
        added_tokens_decoder={"2": {"content": "</s>", "lstrip": True, "special": True}},
    )
    assert_as_written(read(folder), folder)


def test_an_added_token_that_only_the_config_lists_is_kept(tiny_gpt2, tmp_path):
    folder = shutil.copytree(tiny_gpt2, tmp_path / "model")
    added = {str(checkpoints.VOCAB_SIZE): {"content": "<think>"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    assert read(folder).encode("<think>", add_special_tokens=False) == [checkpoints.VOCAB_SIZE]


def test_special_tokens_that_only_the_class_names(tmp_path):
    (tmp_path / "template").write_text("{{ messages[0].content }}{{ eos_token }}")
    served = Frontend(checkpoints.GPT2, chat_template=tmp_path / "template")
    assert served.prompt_ids(chat={"messages": [{"role": "user", "content": "a"}]}) == [64, 50256]


@pytest.mark.parametrize(
    ("model", "step"),
    [
        ("tiny_llama", pre_tokenizers.Metaspace(prepend_scheme="first")),
        ("tiny_llama", pre_tokenizers.Metaspace(prepend_scheme="always")),
        ("tiny_gpt2", pre_tokenizers.ByteLevel(add_prefix_space=False)),
        ("tiny_gpt2", pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=True)])),
    ],
    ids=["first", "always", "bytes", "spaced bytes"],
)
def test_escaping_changes_no_text_and_only_the_ids_of_a_spelling(request, tmp_path, model, step):
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "model")
    theirs = oracle.tokenizer_json(folder)
    theirs.pre_tokenizer = step
    theirs.save(str(folder / "tokenizer.json"))
    ours, escaper = read(folder), Escaper(["<s>", "</s>"])
    for text in TEXTS:
        assert ours.encode(escaper.text(text), add_special_tokens=True) == theirs.encode(text).ids
    ids = ours.encode(escaper.text("one</s>2 <s>two"), add_special_tokens=False)
    assert theirs.decode(ids).lstrip() == "one</s>2 <s>two"


def test_only_tokenizer_model(tmp_path):
    shutil.copy(MISTRAL_FILES / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    ours = read(tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in ("the quick brown fox", "Total:\n\n42 你好🙂"):
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text)


@cache
def real_tekken():
    return json.loads((MISTRAL_FILES / "tekken_240718.json").read_bytes())


def write_tekken(folder, size, **changes):
    """The first tokens of a real file, which are a whole tokenizer too."""
    real = real_tekken()
    config = real["config"] | {"default_vocab_size": size}
    file = folder / "tekken.json"
    file.write_text(json.dumps({"config": config, "vocab": real["vocab"][:size], **changes}))
    return file


def assert_as_mistral_common(folder):
    ours, theirs = read(folder), Tekkenizer.from_file(folder / "tekken.json")
    assert ours.size == theirs.n_words
    for text in TEXTS:
        ids = ours.encode(text, add_special_tokens=True)
        assert ids == theirs.encode(text, bos=True, eos=False), text
        assert ours.encode(text, add_special_tokens=False) == ids[1:]
        assert b"".join(map(ours.vocabulary.bytes_of, ids)).decode() == text
    for token in range(theirs.num_special_tokens):
        assert ours.encode(theirs.id_to_piece(token), add_special_tokens=False) == [token]
    return ours


@pytest.mark.parametrize("size", [20_000, pytest.param(131_072, marks=pytest.mark.slow)])
def test_an_older_tekken_json_alone(tmp_path, size):
    write_tekken(tmp_path, size)
    assert_as_mistral_common(tmp_path)


def test_a_chat_on_tekken_json_alone_has_mistral_commons_ids(tmp_path):
    file = write_tekken(tmp_path, 3000)
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "vocab_size": 3000}')
    template = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    served, messages = Frontend(tmp_path), [{"role": "user", "content": "'The' end: 42"}]
    chat = ChatCompletionRequest(messages=messages)
    expected = MistralTokenizer.from_file(file).encode_chat_completion(chat).tokens
    assert served.prompt_ids(chat={"messages": messages}) == expected
    assert served.model.eos_token_ids == {2}


def test_a_tekken_json_that_names_its_special_tokens(tmp_path):
    write_tekken(tmp_path, 3000, special_tokens=SPECIAL_TOKENS)
    assert assert_as_mistral_common(tmp_path).vocabulary.special_ids["[THINK]"] == 3


def test_tekken_json_beside_a_tokenizer_json_with_llamas_pattern(tmp_path):
    file = write_tekken(tmp_path, 20_000, special_tokens=SPECIAL_TOKENS)
    converted = MistralConverter(str(file)).converted()
    converted.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(LLAMAS_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    converted.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    ours = assert_as_mistral_common(tmp_path)
    wrong = converted.encode("'The'", add_special_tokens=False).ids
    assert ours.encode("'The'", add_special_tokens=False) != wrong


def test_a_gguf_files_tekken_rules(tmp_path):
    file = write_tekken(tmp_path, 20_000, special_tokens=SPECIAL_TOKENS)
    converted = TokenizersBackend(tokenizer_object=MistralConverter(str(file)).converted())
    ours = gguf_tokenizer.build(metadata_of(converted, "gpt2", pre="tekken", bos_token_id=1))
    theirs = Tekkenizer.from_file(file)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, bos=True, eos=False), text


@pytest.mark.parametrize(("content", "cause"), [("{}", "it has no 'config'"), ("{", "Expecting")])
def test_a_damaged_tekken_json_is_named(tmp_path, content, cause):
    (tmp_path / "tekken.json").write_text(content)
    with pytest.raises(FatalError, match=f"tekken.json is damaged: {cause}"):
        read(tmp_path)


def test_a_tokenizer_of_another_vocabulary_is_refused(tiny_llama, tiny_gpt2, tmp_path):
    with pytest.raises(FatalError, match="than the model: its token 3 is '!', and not '<0x00>'"):
        load(tiny_llama, tokenizer=tiny_gpt2)
    with pytest.raises(FatalError, match="it has 50257 tokens, for 300 embeddings"):
        load(tiny_llama, tokenizer=checkpoints.GPT2)
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    written = (tiny_llama / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(written.replace('"▁w7"', '"▁seven"'))
    with pytest.raises(FatalError, match="is '▁seven', and not '▁w7'"):
        load(tiny_llama, tokenizer=other)
    (other / "tokenizer.json").write_text(written.replace("<unk>", "<pad>"))
    assert load(tiny_llama, tokenizer=other).tokenizer.vocabulary.special_ids["<pad>"] == 0
