"""Reads tekken.json, the tokenizer that Mistral's models are trained with."""

import base64
import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from octavo_common.errors import FatalError

# Up to version 7, a file may leave its special tokens unnamed.
_EARLY_SPECIAL_TOKENS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]",
    "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
)  # fmt: skip
_BOS_ID = 1


class Tekken:
    """A byte-level BPE tokenizer, whose special tokens come first and whose ids rank its merges."""

    def __init__(self, file: Path) -> None:
        try:
            content = json.loads(file.read_bytes())
            config = content["config"]
            self._pattern = config["pattern"]
            self._num_special = config["default_num_special_tokens"]
            self._ordinary = content["vocab"][: config["default_vocab_size"] - self._num_special]
            named = {e["rank"]: e["token_str"] for e in content.get("special_tokens") or ()}
        except (ValueError, KeyError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise FatalError(f"{file.name} is damaged: {cause}") from error
        self._special_names = named or dict(enumerate(_EARLY_SPECIAL_TOKENS))

    def build(self) -> Tokenizer:
        """The whole tokenizer, for a folder that has no other."""
        char_of = bytes_to_unicode()  # type: ignore[no-untyped-call]
        ordinary = {
            "".join(char_of[byte] for byte in base64.b64decode(entry["token_bytes"])): token
            for token, entry in enumerate(self._ordinary, self._num_special)
        }
        special = {
            self._special_names.get(token, f"<SPECIAL_{token}>"): token
            for token in range(self._num_special)
        }
        tokenizer = Tokenizer(models.BPE(special | ordinary, generate_merges(ordinary)))
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in special])
        self.set_rules(tokenizer)
        return tokenizer

    def set_rules(self, tokenizer: Tokenizer) -> None:
        """Makes a tokenizer of this vocabulary split words, and start a prompt, as Mistral does.

        The tokenizer.json of many Mistral models was converted with Llama's pattern by mistake.
        """
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(self._pattern), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.model.ignore_merges = True  # a word that is a token stays whole
        bos = {"id": "bos", "ids": [_BOS_ID], "tokens": [tokenizer.id_to_token(_BOS_ID)]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])
