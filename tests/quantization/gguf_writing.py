"""Writes GGUF files with the gguf package."""

import json

import gguf
from gguf import TokenType


def rewrite(source, target, changes=None, **options):
    """Copies a file with other values for some keys. None removes one."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, "", **options)
    writer.kv_data[0].clear()
    changes = changes or {}
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in changes:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in changes.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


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
