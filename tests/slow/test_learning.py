"""Real models learn. Each test takes minutes on a CPU."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import umbel
from tests.conftest import real_file, real_rows
from tests.test_cli import recipe_data
from umbel.recipes import summaries

pytestmark = pytest.mark.slow
MODEL = "model=HuggingFaceTB/SmolLM2-135M-Instruct"


def command(*arguments):
    subprocess.run([sys.executable, "-m", "umbel", *arguments], check=True)


def train_recipe(name, overrides):
    command("init", name)
    command("train", f"{name}.toml", MODEL, "output=run", *overrides)
    return umbel.Run("run")


def held_out(run, key):
    values = [line[key] for line in run.metrics if key in line]
    return values[0], values[-1]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_demo_gains_forty_points(seed):
    command("demo", f"seed={seed}", "output=run")
    before, after = held_out(umbel.Run("run"), "eval/rewards/exact_match")
    assert after - before >= 0.4
    assert umbel.Run("run").findings == []


def test_the_demo_is_learned_with_lora_and_kl():
    command(
        "demo", "lora=true", "objective.beta=0.02", "optimizer.learning_rate=3e-4", "output=run"
    )
    run = umbel.Run("run")
    before, after = held_out(run, "eval/rewards/exact_match")
    assert after - before >= 0.4
    assert run.findings == []


def test_ten_steps_on_gsm8k_take_the_fast_path_and_leave_a_stock_model():
    sizes = "steps=10 sampling.prompts=4 sampling.max_tokens=128 data.eval_share=null"
    run = train_recipe("gsm8k", [*recipe_data("gsm8k"), *sizes.split()])
    assert json.loads(Path("run/run.json").read_text())["path"].startswith("fast path")
    assert [line["step"] for line in run.metrics] == list(range(1, 11))
    assert max(line["grad_norm"] for line in run.metrics) > 0
    inputs = AutoTokenizer.from_pretrained("run/final")("One, two, three,", return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained("run/final")
    assert model(**inputs, labels=inputs["input_ids"]).loss < 5


@pytest.mark.parametrize("name", summaries())
def test_every_recipe_trains_three_steps(name):
    sizes = "steps=3 sampling.prompts=2 sampling.group_size=4 sampling.max_tokens=64"
    evaluation = "evaluation.max_prompts=4 evaluation.samples=1"
    run = train_recipe(name, [*recipe_data(name), *sizes.split(), *evaluation.split()])
    assert [line["step"] for line in run.metrics if "reward" in line] == [1, 2, 3]


def test_grammar_raises_edit_f1_on_jfleg_test():
    data = [
        f"data.train={real_file('jfleg/dev.jsonl')}",
        f"data.eval={real_file('jfleg/test.jsonl')}",
    ]
    sizes = "steps=30 sampling.prompts=4 sampling.max_tokens=48 optimizer.learning_rate=2e-5"
    run = train_recipe("grammar", [*data, *sizes.split(), "evaluation.samples=1", "lora=false"])
    rows = [group["row"] for group in run.completions if group["step"] == 0]
    assert all(row in real_rows("jfleg/test.jsonl") for row in rows[:3])
    copying = umbel.rewards.edit_f1("targets")([row["source"] for row in rows], rows=rows)
    before, after = held_out(run, "eval/reward")
    print(f"edit F1 {before:.3f} before, {after:.3f} after; copying the input {fmean(copying):.3f}")
    assert after > max(before + 0.1, fmean(copying))


def test_a_real_classifier_is_a_reward():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["wonderful, a joy from start to end.", "dull."]
    reward = umbel.rewards.reward_model(name, label="POSITIVE", dtype="float32")
    good, bad = reward(texts, prompts=["The film was "] * 2)
    inputs = AutoTokenizer.from_pretrained(name)("The film was dull.", return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits[0, 1]
    assert good > 0 > bad == pytest.approx(expected.item(), abs=1e-4)
