"""A tiny model that knows some English, ends its answers, and is right about a third of the time.

Asked `c3`, it should answer with the letter `c`. It then tends to add a few more.
"""

import random

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.tiny import BOS, EOS, make_model, make_tokenizer
from umbel.evaluation.forgetting import GENERAL_TEXT

LETTERS = "abcdef"


def rows(digits, **columns):
    return [{"prompt": f"{x}{digit}", "answer": x} | columns for digit in digits for x in LETTERS]


def right(completion, answer):
    return float(completion[:1] == answer)


def quick(cases, *chosen):
    """`cases` as parameters, of which all but the chosen are slow."""
    return [pytest.param(case, marks=[] if case in chosen else pytest.mark.slow) for case in cases]


@pytest.fixture
def healthy(tmp_path_factory):
    """The keys of a run in which it learns."""
    folder = tmp_path_factory.getbasetemp() / "schooled"
    return {
        "model": str(folder) if folder.exists() else save_schooled(folder),
        "output": "run",
        "steps": 30,
        "dtype": "float32",
        "data": {"train": rows(range(6)), "eval": rows(range(6, 10))},
        "rewards": [right],
        "sampling": {"prompts": 6, "max_tokens": 16},
        "optimizer": {"learning_rate": 3e-4},
        "checkpoint": {"keep": 0},
    }


def as_base_model(folder, template=True, ends="~"):
    """A copy that closes its turn with `<|im_end|>`, but ends only at one of `ends`."""
    text = make_tokenizer().backend_tokenizer.to_str().replace("</s>", "<|im_end|>")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(text), bos_token="<s>")
    turn = "{{ m.content }}{% if m.role == 'assistant' %}<|im_end|>{% endif %}"
    tokenizer.chat_template = f"<s>{{% for m in messages %}}{turn}{{% endfor %}}" * template or None
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer(ends, add_special_tokens=False)["input_ids"]
    model.config.eos_token_id = model.generation_config.eos_token_id = ids
    return {"path": model, "tokenizer": tokenizer}


def save_schooled(folder):
    model = make_model(hidden_size=48, intermediate_size=96, initializer_range=0.02)
    tokenizer, draw = make_tokenizer(), random.Random(0)
    words = GENERAL_TEXT[:256].split()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(150):
        ids = torch.full((48, 12), EOS)
        labels = torch.full_like(ids, -100)
        for n in range(len(ids)):
            letter = draw.choice(LETTERS)
            first = letter if draw.random() < 0.25 else draw.choice(LETTERS)
            more = next((k for k in range(7) if draw.random() < 0.5), 7)
            said = f"{letter}{draw.randrange(10)}{first}{''.join(draw.choices(LETTERS, k=more))}"
            row = torch.tensor([BOS, *tokenizer(said)["input_ids"][1:], EOS])
            ids[n, : len(row)], labels[n, 3 : len(row)] = row, row[3:]
        shuffled = " ".join(draw.sample(words, len(words)))  # so that it learns words, not the text
        text = torch.tensor([tokenizer(shuffled)["input_ids"][:256]])
        optimizer.zero_grad()
        (model(ids, labels=labels).loss + model(text, labels=text).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
