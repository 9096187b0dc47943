"""Prompts with images get the model's own log-probs and gradients, from one pass of the tower."""

from contextlib import contextmanager

import pytest
import torch

import umbel
from tests.test_resume import final
from tests.vision import FAMILIES, own_logprobs, picture, tiny_vlm
from umbel.model.towers import tower_parameters
from umbel.model.vision import tower as tower_module
from umbel.model.vision.features import features_of

pytestmark = pytest.mark.filterwarnings("ignore")
SGD = {"name": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
A, B, C = picture(0), picture(1), picture(2, (112, 56))


def letters(completion):
    return sum(map(str.islower, completion)) + len(set(completion)) / 8


def asked(*parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


# The first two differ only in their image. The first row has none, and one has three.
ROWS = [
    {"prompt": "No picture.", "images": []},
    {"prompt": "What is it?", "images": [A]},
    {"prompt": "What is it?", "images": [B]},
    {"prompt": asked("See", A, "and", C, "now."), "images": None},
    {"prompt": "And these?", "images": [C, A, C]},
]


def typed(row):
    prompt = row["prompt"]
    return asked(*row["images"], prompt) if isinstance(prompt, str) else prompt


def keys_for(family, rows=ROWS, **model_keys):
    model, processor = tiny_vlm(family)
    return {
        "model": {"path": model, "tokenizer": processor} | model_keys,
        "output": "run",
        "steps": 1,
        "data": {"train": rows, "shuffle": False},
        "rewards": [letters],
        "sampling": {"prompts": len(rows), "group_size": 3, "max_tokens": 6},
        "optimizer": SGD,
        "checkpoint": {"keep": 0},
    }


def records_of(keys, **more):
    records = []

    class Keep(umbel.Listener):
        def on_record(self, record):
            records.append(record)

    umbel.train(keys, listeners=[Keep()], **more)
    return records


def assert_own_step(family, keys, **more):
    """The sampler's log-probs, and every parameter's move in a step of plain gradient descent."""
    (record,) = records_of(keys, **more)
    model, processor = tiny_vlm(family)
    tokens, loss = record.metrics["completion_tokens"], 0
    for group, advantages in zip(record.groups, record.advantages, strict=True):
        for each, advantage in zip(group.completions, advantages, strict=True):
            logprobs = own_logprobs(model, processor, typed(group.prompt.row), each.ids)
            sampled = torch.tensor(each.sampler_logprobs)
            torch.testing.assert_close(sampled, logprobs.detach(), rtol=0, atol=1e-4)
            loss = loss - advantage * logprobs.sum() / tokens
    loss.backward()
    trained, tower = dict(keys["model"]["path"].named_parameters()), tower_parameters(model)
    assert any(each.grad is not None and each.grad.abs().max() > 1e-3 for each in tower.values())
    for name, start in model.named_parameters():
        is_frozen = name in tower and not keys["model"].get("train_vision")
        expected = torch.zeros_like(start) if is_frozen or start.grad is None else start.grad
        found = (start - trained[name]).detach()
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5, msg=name)
    return record


@contextmanager
def tower_passes(monkeypatch):
    """Those on the tests' own pictures, and not the start-up trial's."""
    passes, forward = [], tower_module.Tower._forward

    def counted(tower, image):
        passes.extend([image.digest] * (image.pixels() in (A, B, C)))
        return forward(tower, image)

    monkeypatch.setattr(tower_module.Tower, "_forward", counted)
    yield passes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_the_models_own_with_each_image_seen_once(family, monkeypatch, capsys):
    with tower_passes(monkeypatch) as passes:
        assert_own_step(family, keys_for(family, train_vision=True))
    assert "images are on the fast path" in capsys.readouterr().out
    assert len(passes) == len(set(passes)) == 3


@pytest.mark.parametrize("family", FAMILIES)
def test_so_it_is_with_a_shared_image_and_any_micro_batches(family):
    rows = [
        {"prompt": asked(A, "and", each, text)} for each, text in ((B, "a"), (B, "b"), (C, "a"))
    ]
    memory = {"pack_tokens": 40, "gradient_checkpointing": True}
    assert_own_step(family, keys_for(family, rows, train_vision=True), memory=memory)


@pytest.mark.parametrize("family", FAMILIES)
def test_so_it_is_on_the_slow_path(family):
    assert_own_step(family, keys_for(family, ROWS[:4], train_vision=True, fast_path=False))


def test_a_model_whose_images_do_more_than_umbel_sees_takes_the_slow_path(monkeypatch, capsys):
    def without_later_layers(*given):
        features, layout = features_of(*given)
        return {name: v if name[1] is None else 0 * v for name, v in features.items()}, layout

    monkeypatch.setattr(tower_module, "features_of", without_later_layers)
    assert_own_step("qwen3_vl", keys_for("qwen3_vl", ROWS[:3]))
    assert "reads its images by itself" in capsys.readouterr().out


def test_a_frozen_towers_features_serve_sampling_updates_and_the_reference(monkeypatch):
    objective = {"beta": 0.1, "iterations": 2}
    with tower_passes(monkeypatch) as passes:
        records_of(keys_for("idefics3"), objective=objective, steps=2)
    assert len(passes) == 2 * 3


@pytest.mark.parametrize("lora", [False, {"rank": 2}])
def test_a_trained_tower_with_kl_and_several_updates_is_as_on_the_slow_path(lora):
    more = {"objective": {"beta": 0.5, "iterations": 2}, "steps": 2, "lora": lora}
    more |= {"optimizer": {"learning_rate": 0.1}}
    runs = [
        umbel.train(
            keys_for("qwen3_vl", ROWS[1:4], train_vision=True, fast_path=fast),
            output=f"{fast}",
            **more,
        )
        for fast in (True, False)
    ]
    torch.testing.assert_close(*map(final, runs), rtol=1e-4, atol=2e-5)
    assert runs[0].metrics[1]["kl"] > 1e-5
    moved = [
        name
        for name, v in final(runs[0]).items()
        if "visual" in name and "lora_B" in name and v.any()
    ]
    assert bool(moved) == bool(lora)


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_image_token_is_never_sampled_though_it_is_the_likeliest(fast_path):
    keys = keys_for("idefics3", ROWS[1:3], fast_path=fast_path)
    model = keys["model"]["path"]
    head, token_id = model.lm_head, model.config.image_token_id
    head.bias = torch.nn.Parameter(
        torch.zeros(head.out_features).index_fill(0, torch.tensor(token_id), 9)
    )
    (record,) = records_of(keys, optimizer={"learning_rate": 1e-9})
    for group in record.groups:
        for each in group.completions:
            assert token_id not in each.ids
            own = own_logprobs(model, keys["model"]["tokenizer"], typed(group.prompt.row), each.ids)
            assert own.max() < -3 and each.sampler_logprobs == pytest.approx(own.tolist(), abs=1e-4)


def test_a_limit_that_falls_inside_an_image_skips_the_row():
    keys = keys_for("idefics3", ROWS[:2])
    (record,) = records_of(keys, data={"max_prompt_tokens": 55})
    assert [group.prompt.row["prompt"] for group in record.groups] == ["No picture."] * 2
    assert record.metrics["skipped_rows"] == 1


def test_the_images_whose_graphs_do_not_fit_pass_the_tower_again(monkeypatch):
    sizes, hold = [], tower_module.Tower._hold

    def room_for_one(tower, image, for_update):
        held = hold(tower, image, for_update)
        if for_update and not sizes:
            sizes.append(held.graph_bytes)
            tower._graph_bytes = 1.5 * held.graph_bytes
        return held

    monkeypatch.setattr(tower_module.Tower, "_hold", room_for_one)
    with tower_passes(monkeypatch) as passes:
        assert_own_step("gemma3", keys_for("gemma3", train_vision=True))
    assert sorted(map(passes.count, set(passes))) == [1, 2, 2]
