"""Images work with episodes, a warm start, resuming, TRL's API, `check`, reports and exports."""

from pathlib import Path

import datasets
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import umbel
from tests.scripted import Played
from tests.test_compat_scripts import SMALL
from tests.test_images import ROWS, SGD, A, B, C, asked, keys_for, letters, records_of, tower_passes
from tests.test_report import open_page  # noqa: F401
from tests.test_resume import assert_same_run, final, interrupted
from tests.vision import FAMILIES, own_logprobs, tiny_vlm
from umbel import InputError
from umbel.compat.trl import GRPOConfig, GRPOTrainer
from umbel.images import images_in
from umbel.model.special_tokens import visible_text

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("vlm")
    for each in tiny_vlm("idefics3"):
        each.save_pretrained(path)
    return str(path)


@pytest.fixture
def keys(folder):
    return keys_for("idefics3") | {"model": folder, "optimizer": {"learning_rate": 1e-2}}


class Camera:
    def reset(self, **row):
        self.shown = 0
        return [{"type": "image", "image": A}]

    def step(self, text):
        self.shown += 1
        blocks = [{"type": "text", "text": "Now <image>"}, {"type": "image", "image": B}]
        return blocks if self.shown == 1 else C, len(set(text)), False


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"])
def test_an_environments_images_train_as_on_the_slow_path(family, monkeypatch):
    def trained(fast_path):
        keys = keys_for(family, [{"prompt": "Look."}], train_vision=True, fast_path=fast_path)
        keys["environment"] = {"use": Camera, "max_turns": 3, "max_turn_tokens": 3}
        (record,) = records_of(keys, sampling={"max_tokens": 400}, output=f"{fast_path}")
        return record.groups[0], dict(keys["model"]["path"].named_parameters())

    with tower_passes(monkeypatch) as passes:
        group, weights = trained(True)
    assert len(passes) == 3
    slow_group, slow_weights = trained(False)
    for each, slow in zip(group.completions, slow_group.completions, strict=True):
        assert [image.pixels() for image in images_in(group.prompt.ids + each.ids)] == [A, B, C]
        assert each.ids == slow.ids
        assert each.sampler_logprobs == pytest.approx(slow.sampler_logprobs, abs=1e-4)
    torch.testing.assert_close(weights, slow_weights, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_may_return_an_image_which_rewards_then_see(family):
    def photo() -> list:
        """Take a photo."""
        return [{"type": "image", "image": B}, {"type": "text", "text": "Done."}]

    def reward(completions):
        shown.extend(turns[1]["content"] for turns in completions)
        return [number % 2 for number in range(len(completions))]

    shown, keys = [], keys_for(family, ROWS[1:2])
    keys |= {"environment": {"tools": [photo], "tool_format": "python"}, "rewards": [reward]}
    played = Played(keys, ["photo()", "."], ["photo()", "!"], sampling={"max_tokens": 300})
    assert [image.pixels() for image in images_in(played.completions[0].ids)] == [B]
    assert shown == [photo()] * 3 and played.metrics["grad_norm"] > 0


def test_rewards_get_typed_prompts_with_the_images_inside(keys):
    calls = []

    def reward(prompts, completions, images, completion_ids):
        calls.append((prompts[0], completions[0], images[0]))
        return [*map(len, map(set, completion_ids))]

    rows = [{"prompt": [{"role": "user", "content": "What?"}], "images": [A]}]
    umbel.train(keys | {"data": {"train": rows}, "rewards": [reward]})
    ((prompt, completion, images),) = calls
    assert (prompt, images) == (asked(A, "What?"), [A]) and type(completion[0]["content"]) is str


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_a_warm_start_has_cross_entropys_gradient(family):
    rows = [
        {"prompt": "What?", "image": image, "answer": text} for image, text in ((A, "a"), (B, "bb"))
    ]
    keys = keys_for(family, rows, train_vision=True)
    keys |= {"objective": {"algorithm": "sft"}, "rewards": [], "sampling": {"prompts": 2}}
    (record,) = records_of(keys, data={"target": "{answer}"})
    model, processor = tiny_vlm(family)
    logprobs = [
        own_logprobs(model, processor, asked(g.prompt.row["image"], "What?"), g.completions[0].ids)
        for g in record.groups
    ]
    (-torch.cat(logprobs).mean()).backward()
    expected = {n: p if p.grad is None else p - p.grad for n, p in model.named_parameters()}
    torch.testing.assert_close(
        dict(keys["model"]["path"].named_parameters()), expected, rtol=1e-4, atol=2e-5
    )


@pytest.mark.parametrize("lora", [False, {"rank": 2}])
def test_a_run_that_trains_the_tower_resumes_exactly_and_exports_with_its_processor(keys, lora):
    keys |= {"model": {"path": keys["model"], "train_vision": True}, "lora": lora, "steps": 3}
    keys |= {
        "objective": {"beta": 0.1},
        "checkpoint": {},
        "data": {"train": ROWS, "eval": ROWS[1:3]},
    }
    whole = umbel.train(keys, output="whole")
    interrupted(keys, 1)
    assert_same_run(run := umbel.train(keys, resume=True), whole)
    run.export("merged", merge=bool(lora))
    model, start = AutoModelForImageTextToText.from_pretrained("merged"), tiny_vlm("idefics3")[0]
    pairs = zip(
        model.model.vision_model.parameters(), start.model.vision_model.parameters(), strict=True
    )
    assert not all(after.equal(before) for after, before in pairs)
    processor = AutoProcessor.from_pretrained("merged")
    inputs = processor.apply_chat_template(
        asked(A, "What is it?"),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    assert run.sample(ROWS[1]) == visible_text(ids.tolist(), processor.tokenizer)


def test_trls_trainer_takes_images_and_trains_the_tower_as_trl_does(folder):
    rows = [{"prompt": [{"role": "user", "content": "What?"}], "image": each} for each in (A, B)]

    def reward(completions, **columns):
        return [letters(turns[0]["content"]) for turns in completions]

    args = GRPOConfig("run", **SMALL | {"max_steps": 1})
    trainer = GRPOTrainer(folder, reward, args, datasets.Dataset.from_list(rows))
    assert trainer.processing_class.image_processor
    trainer.train()
    trainer.save_model("saved")
    assert AutoProcessor.from_pretrained("saved").image_processor
    saved, start = final(umbel.Run("run")), tiny_vlm("idefics3")[0].state_dict()
    assert any(not saved[name].equal(start[name]) for name in saved if "vision_model" in name)


def test_check_says_what_an_image_costs_and_its_advice_lowers_that(keys):
    keys |= {"data": {"train": ROWS[1:3]}}
    said = umbel.check(keys).images
    assert "An image costs 34 tokens" in said and "do_image_splitting = false" in said
    model = {"path": keys["model"], "processor_options": {"do_image_splitting": False}}
    assert "cost 7 in place of 34" in said
    assert "An image costs 7 tokens" in umbel.check(keys | {"model": model}).images


def test_the_report_shows_thumbnails_which_overwriting_removes(keys, open_page):  # noqa: F811
    umbel.train(keys | {"data": {"train": ROWS[1:3], "eval": ROWS[4:]}})
    assert len([*Path("run/thumbnails").iterdir()]) == 3
    page = open_page("run/report.html")
    widths = page.locator("#held-out .prompt img").evaluate_all(
        "all => all.map(i => i.naturalWidth)"
    )
    assert widths == [112, 56, 112] and page.locator("#groups .prompt img").count() == 1
    umbel.train(keys | {"data": {"train": ROWS[:1]}}, overwrite=True)
    assert not [*Path("run").glob("thumbnails/*")]


def test_vllm_is_refused_an_adapter_on_the_tower(keys):
    keys |= {"model": {"path": keys["model"], "train_vision": True}, "lora": {}, "optimizer": SGD}
    with pytest.raises(InputError, match="vLLM would sample without the adapter on the vision"):
        umbel.train(keys, sampling={"engine": "vllm-server"})
