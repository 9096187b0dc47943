"""Outside umbel's own passes, the model is a stock one."""

import pytest
import torch

import umbel
from tests.tiny import make_model, make_tokenizer


class Watching(umbel.Listener):
    def __init__(self, look):
        self.look, self.seen = look, []

    def on_start(self, control):
        self.model = control.model

    def on_record(self, record):
        self.seen.append(self.look(self.model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_listener_can_disable_the_adapter(settings, dtype):
    base, ids = make_model(dtype=dtype), torch.arange(9)[None]
    expected = base(ids).logits

    def look(model):
        assert not [each for each in model.modules() if "forward" in vars(each)]
        with model.disable_adapter():
            without = model(ids).logits
        return torch.equal(without, expected), torch.equal(model(ids).logits, expected)

    keys = {"model": {"path": base, "tokenizer": make_tokenizer()}, "dtype": "auto", "lora": True}
    umbel.train(settings | keys, listeners=[watching := Watching(look)])
    assert watching.seen == [(True, False)] * 2


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_listener_that_leaves_it_in_training_mode_brings_no_dropout(settings, fast_path):
    def norms(output, *listeners):
        model = {"path": make_model("gpt2"), "tokenizer": make_tokenizer(), "fast_path": fast_path}
        keys = {"model": model, "output": output, "objective": {"beta": 0.1}}
        return [
            line["grad_norm"] for line in umbel.train(settings | keys, listeners=listeners).metrics
        ]

    assert norms("a", Watching(lambda model: model.train())) == norms("b")
