"""A random Llama with next to no arithmetic, but a full vocabulary and a long context."""

from pathlib import Path

import torch
import transformers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(folder: Path, max_len: int = 32768) -> Path:
    tokenizer = transformers.TokenizersBackend.from_pretrained(TOKENIZER)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=max_len,
        hidden_size=16,
        intermediate_size=16,
        head_dim=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        initializer_range=0.15,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
