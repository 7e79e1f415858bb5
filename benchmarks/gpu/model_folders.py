"""Writes a model's folder, with a published model's shapes and random weights."""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.gpu.random_models import Shape

_SPECIAL = ["<s>", "</s>"]


def write(folder: Path, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
    """Writes shards, as for a published large model.

    The device only speeds up making the weights.
    """
    transformers.logging.disable_progress_bar()
    config = shape.config(bos_token_id=0, eos_token_id=1, max_position_embeddings=40960)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder, max_shard_size="4GB")
    transformers.TokenizersBackend(
        tokenizer_object=_tokenizer(shape.vocab_size), bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)


def _tokenizer(size: int) -> Tokenizer:
    """Bytes, and then short words, so that any token decodes to text."""
    pieces = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spellings = ("Ġ" + "".join(w) for n in range(1, 5) for w in product(ascii_lowercase, repeat=n))
    words = list(islice(spellings, size - len(pieces)))
    vocabulary = {piece: index for index, piece in enumerate(pieces + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer
