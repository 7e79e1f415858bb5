"""Reads the tokenizer in a folder, with its chat templates and the names of its special tokens."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, decoders
from transformers import AutoTokenizer, TokenizersBackend

from octavo_common.errors import FatalError, first_line
from octavo_scheduler.frontend.text.tekken import Tekken


def read(folder: Path) -> TokenizersBackend:
    """Raises FatalError if the folder has no tokenizer, or a damaged one."""
    missing = FatalError(f"{folder} has no tokenizer.json: name a tokenizer with --tokenizer")
    try:
        tokenizer = _read(folder)
    except Exception as error:  # transformers and tokenizers raise many kinds
        if not any([*folder.glob("tokenizer.*"), *folder.glob("tekken.json")]):
            raise missing from error
        raise FatalError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
    # Given no files, transformers makes a tokenizer of special tokens alone, without complaint.
    if not isinstance(tokenizer, TokenizersBackend) or not ordinary_pieces(tokenizer):
        raise missing
    return tokenizer


def ordinary_pieces(tokenizer: TokenizersBackend) -> dict[int, str]:
    """The vocabulary by id, without the added tokens."""
    added = tokenizer.added_tokens_decoder
    return {token: piece for piece, token in tokenizer.get_vocab().items() if token not in added}


def _read(folder: Path) -> Any:
    tekken_file = folder / "tekken.json"
    if (folder / "tokenizer.json").exists():
        tokenizer = _as_written(folder)
        encoder = tokenizer.backend_tokenizer
        if tekken_file.exists() and isinstance(encoder.decoder, decoders.ByteLevel):
            Tekken(tekken_file).set_rules(encoder)
        return tokenizer
    if tekken_file.exists():
        built = Tekken(tekken_file).build()
        # The empty `vocab_file` skips transformers' converter, which needs mistral-common.
        return TokenizersBackend.from_pretrained(
            folder, tokenizer_object=built, vocab_file="", bos_token="<s>", eos_token="</s>"
        )
    return _by_class(folder)


def _as_written(folder: Path) -> TokenizersBackend:
    """tokenizer.json, and any added tokens that only tokenizer_config.json lists."""
    tokenizer: TokenizersBackend = TokenizersBackend.from_pretrained(
        folder, fix_mistral_regex=False, split_special_tokens=False
    )
    # Loading replaces tokenizer.json's matching rules for added tokens with the config's.
    configured = tokenizer.added_tokens_decoder
    for entry in json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]:
        if token := configured.get(entry.pop("id")):
            written = AddedToken(**entry | {"special": entry["special"] or token.special})
            if repr(written) != repr(token):
                tokenizer.backend_tokenizer.add_tokens([written])
    if tokenizer.eos_token is None:  # GPT-2's files leave the special tokens to its class
        with suppress(Exception):
            for name, spelling in _by_class(folder).special_tokens_map.items():
                if spelling in tokenizer.added_tokens_encoder:
                    setattr(tokenizer, name, spelling)
    return tokenizer


def _by_class(folder: Path) -> Any:
    """transformers' class for the model, which has splitting rules of its own."""
    # mistral-common's tokenizer has no Jinja template, and is not one of `tokenizers`.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
