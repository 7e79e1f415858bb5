"""Small random checkpoints, written by transformers, with real kinds of tokenizer."""

import json
from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

BOS, EOS = 1, 2
VOCAB_SIZE = 300
MAX_LEN = 1024
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ greeting }}{% if add_generation_prompt %}assistant:{% endif %}"
)
_SIZES = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": MAX_LEN,
}
_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_PATCHES = {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"vision_config": _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 8}}
# The text model's type, and the rest of the config.
_MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": _TOWER | _PATCHES, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text",
        {
            "vision_config": _TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4},
            "audio_config": _TOWER | {"output_proj_dims": 8},
        },
    ),
    "mistral3": ("ministral3", {"vision_config": _TOWER | _PATCHES, "image_token_index": 999}),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
}
_SPECIAL = ["<unk>", "<s>", "</s>"]
_WORDS = ["one", "two", "three", "four", "five", "green"]


def sentencepiece_tokenizer():
    """Like Llama 2's: spaces as U+2581, bytes as a fallback, and a BOS in front."""
    pieces = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *_WORDS]
    pieces += [f"▁{word}" for word in _WORDS]
    pieces += [f"▁w{index}" for index in range(VOCAB_SIZE - len(pieces))]
    tokenizer = Tokenizer(models.Unigram([(p, -1.0) for p in pieces], 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer


def byte_level_tokenizer():
    """Like GPT-2's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = " ".join(_WORDS * 2) + " the quick brown fox jumps over a lazy dog 你好 🙂"
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def write_llama(
    folder, *, family="llama", dtype=torch.float32, max_shard_size="1GB", seed=0, **settings
):
    """Or one of its kin."""
    config = transformers.AutoConfig.for_model(family, **_common() | _SIZES | settings)
    is_byte_level = "qwen" in family or family == "gpt_oss"
    tokenizer = byte_level_tokenizer() if is_byte_level else sentencepiece_tokenizer()
    return _write(folder, config, tokenizer, TEMPLATE, dtype, max_shard_size, seed)


def write_multimodal(folder, *, family, dtype=torch.float32, seed=0, **settings):
    """`settings` are the text model's."""
    text_type, towers = _MULTIMODAL[family]
    text = {"model_type": text_type} | _common() | _SIZES | settings
    tied = {name: settings[name] for name in settings.keys() & {"tie_word_embeddings"}}
    config = transformers.AutoConfig.for_model(family, text_config=text, **deepcopy(towers), **tied)
    tokenizer = byte_level_tokenizer() if "qwen" in family else sentencepiece_tokenizer()
    kind = transformers.AutoModelForImageTextToText
    return _write(folder, config, tokenizer, TEMPLATE, dtype, "1GB", seed, kind)


def write_gpt2(folder, *, dtype=torch.float32, **settings):
    defaults = {"n_embd": 40, "n_layer": 2, "n_head": 2, "n_positions": MAX_LEN}
    config = transformers.GPT2Config(**_common() | defaults | settings)
    return _write(folder, config, byte_level_tokenizer(), None, dtype, "1GB")


def write_opt(folder, **settings):
    defaults = {"hidden_size": 48, "ffn_dim": 60, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.OPTConfig(**_common() | defaults | settings)
    return _write(folder, config, byte_level_tokenizer(), None, torch.float32, "1GB")


def edit_json(file, **changes):
    """Sets keys, and removes those set to None."""
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({k: v for k, v in content.items() if changes.get(k, 0) is not None}))


def _common():
    return {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS}


def _write(folder, config, tokenizer, template, dtype, max_shard_size, seed=0, kind=None):
    torch.manual_seed(seed)
    model = (kind or transformers.AutoModelForCausalLM).from_config(config)
    with torch.no_grad():  # the usual initial values would hide a dropped bias or norm weight
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith(("weight", "scale"))
            parameter.normal_(mean=1.0 if is_scale else 0.0, std=0.15)
            if name.endswith("A_log"):  # so that some heads remember for hundreds of tokens
                parameter += torch.linspace(-6, 0, len(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    transformers.TokenizersBackend(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder
