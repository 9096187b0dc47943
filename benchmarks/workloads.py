"""What both trainers are given: the model, the prompts and the reward."""

import argparse
import json
import random
import string
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_NOISE = random.Random(0)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = "\nThink step by step, then give the final number after ####."
RANDOM_MODELS = {  # the shapes of SmolLM2-135M, Qwen2.5-1.5B and Qwen3-1.7B, with no Hub
    "random-135m": ("llama", 49152, 576, 1536, 30, 9, 3),
    "random-27m": ("llama", 9830, 576, 1536, 6, 9, 3),  # a fifth of the layers and vocabulary
    "random-1.5b": ("llama", 151936, 1536, 8960, 28, 12, 2),
    "random-1.7b": ("qwen3", 151936, 2048, 6144, 28, 16, 8),
    "random-tiny": ("qwen3", 512, 64, 128, 2, 4, 2),
}
# Random models of one size with MODEL's tokenizer, which differ in how their layers mix tokens.
_SIZE = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
FAMILIES = {
    "random-dense": ("qwen3", {}),
    "random-sliding": ("gemma3_text", {"sliding_window": 512, "query_pre_attn_scalar": 64}),
    "random-hybrid": (
        "qwen3_5_text",
        {
            "linear_num_key_heads": 8,
            "linear_num_value_heads": 8,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
        },
    ),
}


@dataclass(frozen=True)
class Workload:
    prompts: int
    examples: int  # worked examples in front of every question
    group_size: int = 8
    max_tokens: int = 128
    lora_rank: int = 0  # on every linear layer; at 0 all weights train
    beta: float = 0.0
    reward: str = "benchmarks.workloads.checksum"
    half_flat: bool = False  # whether every second group's rewards are equal
    endless: bool = True  # whether every completion runs to `max_tokens`
    learning_rate: float = 1e-6
    seed: int = 0
    temperature: float = 1.0
    sentences: bool = False  # the demo's prompts, in place of GSM8K's
    images: bool = False  # whether rows have one, and the vision tower trains
    turns: int = 1  # of an episode. With the observations between them, they fill `max_tokens`
    observation_tokens: int = 0
    tool_seconds: float = 0.0

    @property
    def turn_tokens(self) -> int:
        return (self.max_tokens - (self.turns - 1) * self.observation_tokens) // self.turns


_EPISODES = Workload(prompts=2, examples=5, max_tokens=320, turns=4, observation_tokens=64)
WORKLOADS = {
    "short": Workload(prompts=4, examples=0),
    "few-shot": Workload(prompts=2, examples=5),
    "lora-kl": Workload(prompts=4, examples=0, lora_rank=16, beta=0.04),
    "half-flat": Workload(prompts=4, examples=0, half_flat=True),
    "uneven": Workload(prompts=2, examples=0, group_size=16, max_tokens=512, endless=False),
    "long-tail": Workload(prompts=2, examples=0, max_tokens=320, endless=False, temperature=0.6),
    "structured": Workload(
        prompts=8,
        examples=0,
        max_tokens=40,
        reward="benchmarks.workloads.noise",
        endless=False,
        temperature=0.5,
        sentences=True,
    ),
    "episodes": _EPISODES,
    "slow-tool": replace(_EPISODES, tool_seconds=0.5),
}


def add_inputs(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "--model",
        default=MODEL,
        help=f"a Hub id, a folder, or one of {', '.join(RANDOM_MODELS | FAMILIES)}",
    )
    parser.add_argument(
        "--data",
        default="../shared/data/gsm8k/train.jsonl",
        help="GSM8K's train.jsonl; it comes from the Hub if this file is absent",
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=3,
        choices=range(1, 100),
        metavar="N",
        help="of several, the first warms up and is not timed",
    )
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    return parser


def read_gsm8k(path: Path) -> list[dict[str, str]]:
    """GSM8K's training rows, from `path` if it exists and otherwise from the Hub."""
    if path.exists():
        with path.open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split="train"))


def prompt_rows(
    workload: Workload, gsm8k: list[dict[str, str]], steps: int
) -> list[dict[str, Any]]:
    """Chat prompts for `steps` steps, in the order both trainers take them."""
    if workload.sentences:
        from umbel.recipes.sentences import PROMPT, make_rows

        texts = (PROMPT.format(**row) for row in make_rows(workload.prompts * steps, False))
        return [{"prompt": [{"role": "user", "content": text}], "flat": False} for text in texts]
    examples = []
    for row in gsm8k[: workload.examples]:
        examples.append({"role": "user", "content": row["question"] + INSTRUCTION})
        examples.append({"role": "assistant", "content": row["answer"]})
    questions = gsm8k[workload.examples :][: workload.prompts * steps]
    return [
        {
            "prompt": [*examples, {"role": "user", "content": row["question"] + INSTRUCTION}],
            "flat": workload.half_flat and number % 2 == 1,
        }
        for number, row in enumerate(questions)
    ]


def random_rows(count: int, tokens: int, vocabulary: int) -> list[dict[str, Any]]:
    """Prompts that a random model's template makes exactly `tokens` long. No two start alike."""
    draw, words = random.Random(0), range(10, vocabulary - 100)
    further = tokens - 5  # the template adds four
    texts = (
        " ".join(map(str, [first, *draw.choices(words, k=further)]))
        for first in draw.sample(words, count)
    )
    return [{"prompt": [{"role": "user", "content": text}], "flat": False} for text in texts]


def prompt_ids(rows: list[dict[str, Any]], tokenizer: Any) -> list[tuple[int, ...]]:
    chats = [row["prompt"] for row in rows]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
    return [tuple(ids) for ids in encoded["input_ids"]]


def ids_by_step(
    rows: list[dict[str, Any]], workload: Workload, tokenizer: Any
) -> list[list[tuple[int, ...]]]:
    ids, size = prompt_ids(rows, tokenizer), workload.prompts
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def checksum(completion_ids: list[list[int]], flat: list[bool], **_: Any) -> list[float]:
    """A reward that costs nothing and differs for every completion, except in a `flat` row."""
    return [
        0.0 if is_flat else zlib.crc32(repr(ids).encode()) / 2**32
        for ids, is_flat in zip(completion_ids, flat, strict=True)
    ]


def noise(completions: Sequence[Any], **_: Any) -> list[float]:
    """A reward that differs even where completions are the same, so no group is left out."""
    return [_NOISE.random() for _ in completions]


def timed(steps: list[Any]) -> list[Any]:
    return steps[1:] or steps


def save_model(model: str, folder: Path, endless: bool = True) -> None:
    """Copy `model`. If `endless`, give it an end token that it cannot write."""
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    if model in RANDOM_MODELS:
        tokenizer, network = random_model(*RANDOM_MODELS[model])
    elif model in FAMILIES:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        network = family_model(*FAMILIES[model], len(tokenizer))
    else:
        tokenizer = AutoTokenizer.from_pretrained(model)
        network = AutoModelForCausalLM.from_pretrained(model)
    if endless or model in RANDOM_MODELS:
        tokenizer.add_special_tokens({"eos_token": "<never>"})  # an id that has no logit
        network.config.eos_token_id = None
        network.generation_config.eos_token_id = tokenizer.eos_token_id
    tokenizer.save_pretrained(folder)
    network.save_pretrained(folder)


def family_model(kind: str, settings: dict[str, Any], vocabulary: int) -> Any:
    """Its kinds of layers alternate as its family's do by default."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    shared = {"vocab_size": vocabulary, "tie_word_embeddings": True} | _SIZE
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shared | settings))


def random_model(kind: str, vocabulary: int, *sizes: int) -> tuple[Any, Any]:
    """Its tokenizer has a token per word or sign, so prompts have about their usual length."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    names = [*string.printable.strip(), *(str(n) for n in range(10, vocabulary))][:vocabulary]
    core = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="!", chat_template=template
    )
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    shape = dict(zip(keys.split(), sizes, strict=True))
    shape["head_dim"] = shape["hidden_size"] // shape["num_attention_heads"]
    config = AutoConfig.for_model(
        kind, vocab_size=vocabulary, tie_word_embeddings=True, max_position_embeddings=8192, **shape
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return tokenizer, AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
