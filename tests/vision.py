"""Tiny vision-language models of each family, with their real processors and chat templates."""

import re
import sys
from functools import cache
from importlib import import_module
from unittest.mock import patch

import numpy as np
import PIL.Image
import torch
import transformers as tf

from tests.shrinking import _disturb
from tests.test_chat import BUNDLED
from tests.tiny import make_tokenizer

_PIXTRAL = "transformers.models.pixtral"
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.1}
SIGLIP = TOWER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 14}
THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
QWEN_TOKENS = "<|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> <|im_start|> <|im_end|>"


def picture(seed, size=(56, 84)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return PIL.Image.fromarray(blocks).resize(size, PIL.Image.Resampling.NEAREST)


def _tokenizer(template, tokens, **named):
    text = (BUNDLED / f"{template}.jinja").read_text(encoding="utf-8")
    tokenizer = make_tokenizer(text, adds_bos=False)
    tokenizer.add_tokens(tokens.split(), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(named)
    return tokenizer


def _qwen(kind, template, text=(), **tower):
    tokenizer = _tokenizer(template, QWEN_TOKENS)
    images = tf.Qwen2VLImageProcessorPil(size={"shortest_edge": 28**2, "longest_edge": 112**2})
    processor = tf.Qwen2_5_VLProcessor if kind is tf.Qwen2_5_VLConfig else tf.Qwen3VLProcessor
    with patch.object(processor, "check_argument_for_proper_class"):  # videos need torchvision
        processor = processor(images, tokenizer, None, tokenizer.chat_template)
    names = "vision_start", "vision_end", "image", "video"
    ids = tokenizer.convert_tokens_to_ids(QWEN_TOKENS.split())
    keys = {f"{name}_token_id": each for name, each in zip(names, ids, strict=False)}
    text = {"rope_parameters": dict(THREE_AXES)} | dict(text)
    return processor, kind, text, keys | {"vision_config": QWEN_TOWER | tower}


def _idefics3():
    cells = " ".join(f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2))
    tokenizer = _tokenizer("idefics3", f"<global-img> <|im_start|> {cells}")
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = tf.Idefics3ImageProcessorPil(**sizes)
    processor = tf.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    keys = {"vision_config": SIGLIP, "image_token_id": processor.image_token_id, "pad_token_id": 1}
    return processor, tf.Idefics3Config, {"model_type": "llama"}, keys


def _gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    named["image_token"] = "<image_soft_token>"
    tokens = " ".join([*named.values(), "<start_of_turn>", "<end_of_turn>"])
    tokenizer = _tokenizer("gemma3", tokens, **named)
    images = tf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = tf.Gemma3Processor(images, tokenizer, tokenizer.chat_template, 16)
    text = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
    keys = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in named}
    keys |= {"vision_config": SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 16}
    return processor, tf.Gemma3Config, text | {"query_pre_attn_scalar": 16}, keys


def _mistral3():
    template = (BUNDLED / "mistral_medium_3_5.jinja").read_text(encoding="utf-8")
    tokens = {"[IMG]", "[IMG_BREAK]", "[IMG_END]", *re.findall(r"\[/?[A-Z_]{4,}\]", template)}
    tokenizer = _tokenizer("mistral_medium_3_5", " ".join(sorted(tokens)))
    images = tf.PixtralImageProcessorPil(size={"longest_edge": 48}, patch_size=8)
    # The processor takes one function from a module that needs torchvision. Its twin has it too.
    twin = import_module(f"{_PIXTRAL}.image_processing_pil_pixtral")
    sys.modules[f"{_PIXTRAL}.image_processing_pixtral"] = twin
    kind = import_module(f"{_PIXTRAL}.processing_pixtral").PixtralProcessor
    del sys.modules[f"{_PIXTRAL}.image_processing_pixtral"]
    processor = kind(images, tokenizer, 8, 2, tokenizer.chat_template)
    tower = SIGLIP | {"model_type": "pixtral", "image_size": 48, "patch_size": 8, "head_dim": 8}
    keys = {"vision_config": tower, "image_token_index": processor.image_token_id}
    return processor, tf.Mistral3Config, {"model_type": "mistral", "sliding_window": None}, keys


_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": THREE_AXES | {"partial_rotary_factor": 1.0},
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
FAMILIES = {
    "idefics3": _idefics3,
    "qwen2_5_vl": lambda: _qwen(tf.Qwen2_5_VLConfig, "qwen2_5_vl", fullatt_block_indexes=[1]),
    "qwen3_vl": lambda: _qwen(
        tf.Qwen3VLConfig, "qwen3_vl", deepstack_visual_indexes=[0, 1], num_position_embeddings=16
    ),
    "qwen3_5": lambda: _qwen(
        tf.Qwen3_5Config, "qwen3_5_nothink", _HYBRID, num_position_embeddings=16
    ),
    "gemma3": _gemma3,
    "mistral3": _mistral3,
}


@cache
def _parts(family):
    return FAMILIES[family]()


def tiny_vlm(family):
    """A new model, always with the same weights, and its processor."""
    processor, kind, text, keys = _parts(family)
    ids = {"vocab_size": len(processor.tokenizer), "bos_token_id": 0, "eos_token_id": 1}
    copies = {name: dict(v) if isinstance(v, dict) else v for name, v in keys.items()}
    config = kind(text_config=TEXT | ids | {"pad_token_id": 1} | text, **copies)
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config).eval()
    _disturb(model)
    return model, processor


def own_logprobs(model, processor, messages, completion_ids):
    """By transformers alone, from typed messages with their images inside."""
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    shape, ids = inputs["input_ids"].shape, torch.tensor([[*completion_ids]])
    for name, value in inputs.items():
        if value.shape == shape:
            more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}.get(name, 0 * ids)
            inputs[name] = torch.cat([value, more], 1)
    logits = model(**inputs, use_cache=False).logits[0, shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids.T)[:, 0]
