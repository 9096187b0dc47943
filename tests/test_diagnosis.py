"""Real runs that are set up to go wrong raise their finding, and healthy ones raise none."""

# ruff: noqa: F811

import zlib
from pathlib import Path

import pytest

import umbel
from tests.schooled import healthy, quick, right, rows  # noqa: F401
from umbel.config.keys import dotted_keys

pytestmark = pytest.mark.xdist_group("schooled")


def brief(completion):
    return -len(completion) / 20


HEALTHY = {
    "plain": {},
    "two rewards": {"rewards": [right, brief], "objective": {"algorithm": "gspo", "iterations": 2}},
    "lora and kl": {"lora": {}, "objective": {"beta": 0.02, "iterations": 2}},
}


@pytest.mark.parametrize("seed", quick(range(4), 0))
@pytest.mark.parametrize("name", quick(HEALTHY, "plain"))
def test_a_healthy_run_learns_and_raises_nothing(healthy, name, seed, capsys):
    run = umbel.train(healthy, seed=seed, **HEALTHY[name])
    printed = capsys.readouterr().out
    assert run.findings == []
    assert "warning" not in printed
    assert "Held-out reward rose" in printed


def by_prompt(completion, answer):
    return ord(answer) / 1000


def always(completion):
    return 1.0


def one_answer(completion):
    return float(completion[:1] == "a") - 0.2 * abs(len(completion) - 1)


def lottery(completion, prompt, trainer_state):
    return zlib.crc32(f"{prompt}{completion}{trainer_state.global_step}".encode()) % 20 == 0


def longer(completion):
    return len(completion) / 16


def says_it_often(completion):
    return completion.count("a")


def jackpot(completion, answer, trainer_state):
    return right(completion, answer) * (1000 if trainer_state.global_step == 12 else 1)


def rate(value):
    return {"optimizer": {"learning_rate": value}}


LEAKY = {"train": [row | {"answer": "a"} for row in rows(range(6))], "eval": rows(range(6, 10))}
FAULTS = {
    "flat": ("no_signal", "'by_prompt'", {"rewards": [right, by_prompt], "steps": 3}),
    "easy": ("saturated", "'always'", {"rewards": [always], "steps": 3}),
    "short": ("cut_off", "limit of 1", {"sampling": {"max_tokens": 1}, "steps": 3}),
    "one answer": ("collapse", "same text", {"rewards": [one_answer]} | rate(2e-3)),
    "leak": ("hacking", "held-out", {"data": LEAKY} | rate(1e-3)),
    "side reward": (
        "hacking",
        "comes from 'right'",
        {"rewards": [lottery, right], "steps": 40} | rate(1e-3),
    ),
    "long": ("length", "grew", {"rewards": [longer]} | rate(1e-3)),
    "loop": ("repetition", "repeats", {"rewards": [says_it_often]} | rate(2e-3)),
    "drift": ("kl", "KL", {"objective": {"beta": 1e-4}, "steps": 10} | rate(3e-2)),
    "reuse": ("clipping", "clipped", {"objective": {"iterations": 8}, "steps": 5} | rate(3e-3)),
    "outlier": (
        "spike",
        "spike",
        {"rewards": [jackpot], "objective": {"scale": "none"}, "steps": 14},
    ),
    "hot": ("forgetting", "general text", {"steps": 10} | rate(1e-2)),
}


@pytest.mark.parametrize("name", quick(FAULTS, *FAULTS.keys() - {"side reward", "long", "loop"}))
def test_a_fault_raises_its_finding_once_with_a_key_to_change(healthy, name, capsys):
    kind, words, changes = FAULTS[name]
    run = umbel.train(healthy, **changes)
    (found,) = (f for f in run.findings if f["kind"] == kind and words in f["seen"] + f["cause"])
    assert capsys.readouterr().out.count(found["seen"]) == 1
    assert any(key in found["fix"] for key in ("rewards", *(k for k in dotted_keys() if "." in k)))
    assert found["cause"] in (run.path / "report.html").read_text()


def test_a_kind_can_be_ignored(healthy):
    keys = FAULTS["short"][2]
    assert umbel.train(healthy, **keys, diagnosis={"ignore": "cut_off"}).findings == []


def test_forgetting_is_measured_on_the_users_text(healthy):
    Path("mine.txt").write_text("The town grew up where the river could first be crossed")
    keys = {"steps": 1, "data": {"eval": None}, "optimizer": {"learning_rate": 0}}
    (usual,) = umbel.train(healthy, **keys, diagnosis={"text_every": 1}).metrics
    diagnosis = {"text": "mine.txt", "text_every": 1}
    (mine,) = umbel.train(healthy, **keys, output="b", diagnosis=diagnosis).metrics
    assert mine["text_loss"] != usual["text_loss"]
    assert mine["text_loss_change"] == usual["text_loss_change"] == 0
    with pytest.raises(umbel.InputError, match=r"diagnosis\.text: there is no file"):
        umbel.train(healthy, output="c", diagnosis={"text": "absent.txt"})
