"""Scores are compared only where they mean the same."""

# ruff: noqa: F811

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w

import umbel as library
from tests.conftest import letter_share
from tests.schooled import quick
from tests.test_cli import umbel  # noqa: F401
from tests.test_distributed import torchrun
from tests.test_resume import interrupted, kept
from tests.test_training import with_held_out
from tests.tiny import make_model
from umbel.evaluation.definition import definition
from umbel.rewards.loading import load_function
from umbel.store.checkpoints import Checkpoints, _sealed

REWARDS = '''
import functools, os, re, sys
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import helpers
import umbel

BONUS, WORDS, TABLE = 1, {"a", "b", "c", "d"}, {"used": 2, "unused": 3}
ARGS = Namespace(limit=4, steps=5)
PATTERN = re.compile("[a-m]")
LOG = Path(__file__).parent / "seen.log"
ANSWERS = (Path(__file__).parent / "answers.txt").read_text().split()
SEEN, STATS = [], {"calls": 0}
calls = 6
inner = umbel.rewards.regex(pattern="x")

@functools.lru_cache
def cached(text): return len(text) + 7

def twice(function):
    @functools.wraps(function)
    def wrapper(completion): return 2 * function(completion)
    return wrapper

@twice
def decorated(completion): return 8

def closing_over(scale): return lambda text: scale
closure = closing_over(9)
first, second = lambda text: 10, lambda text: 11

@dataclass(slots=True)
class Limits:
    most: int = 12

class Base:
    def extra(self): return 13

class Scale(Base):
    FLOOR = 14
    def __init__(self): self.factor, self.count, self.limits = 15, 0, Limits()
    @property
    def offset(self): return 16
    def extra(self): return super().extra()
    def __call__(self, text):
        self.count += 1
        return self.factor + self.FLOOR + self.offset + self.extra() + self.limits.most
scale = Scale()

def unrelated(): return 17

def reward(completion, tolerance=18):
    """Pays well."""
    global calls
    from lazy import late
    calls += 1
    STATS["calls"] += 1
    SEEN.append(completion)
    print(os.environ["PATH"][:0], end="", file=sys.stderr)
    LOG.write_text(completion)
    parts = [BONUS, completion in WORDS, TABLE["used"], ARGS.limit, completion in ANSWERS]  # a note
    parts += [cached(completion), decorated(completion), closure(""), first(""), scale("")]
    parts += [bool(PATTERN.search(completion)), helpers.score(), late(), inner([completion])[0]]
    return sum(parts) + 19
'''
FILES = {
    "r.py": REWARDS,
    "helpers.py": "LEVEL = 20\ndef score(): return LEVEL + 21\n",
    "lazy.py": "def late(): return 22\n",
    "answers.txt": "yes 23",
}


def defined(folder, old="", new=""):
    """The definition of the reward in a new copy of its files, and the reward."""
    Path(folder).mkdir()
    assert sum(text.count(old) for text in FILES.values()) == 1 or not old
    for name, text in FILES.items():
        Path(folder, name).write_text(text.replace(old, new))
    for name in ("helpers", "lazy"):
        sys.modules.pop(name, None)
    sys.path.insert(0, str(Path(folder).absolute()))
    reward = load_function(f"{folder}/r.py:reward", {}, "rewards.0")
    return definition(reward, {}), reward


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in ("helpers", "lazy"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "old",
    [
        *("= 1, {", '"d"}', '"used": 2', "limit=4", "[a-m]", "calls = 6", 'pattern="x"', "+ 7"),
        *("2 * f", "return 8", "over(9)", "text: 10", "int = 12", "return 13", "= 14", "= 15"),
        *("return 16", "=18", "+ 19", "= 20", "+ 21", "return 22", "yes 23"),
    ],
)
def test_an_edit_to_whatever_a_reward_uses_changes_its_definition(old):
    new = old.translate(str.maketrans("123456789mx", "234567891ny")).replace('"d"', '"e"')
    assert defined("a")[0] != defined("b", old, new)[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a note", "# another\n\n"),
        ("Pays well.", "Pays."),
        ("sum(parts) + 19", "(sum( parts )\n + 19)"),
        ("return 17", "return 0"),
        ("steps=5", "steps=50"),
        ('"unused": 3', '"unused": 4'),
        ("text: 11", "text: 0"),
    ],
)
def test_an_edit_that_changes_no_score_leaves_it(old, new):
    assert defined("a")[0] == defined("b", old, new)[0]


def test_it_outlasts_being_called_and_holds_in_another_process_and_folder():
    before, reward = defined("a")
    reward("abc")
    assert definition(reward, {}) == before
    shutil.copytree("a", "elsewhere")
    program = "import r, umbel.evaluation.definition as d; print(d.definition(r.reward, {}))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd="elsewhere", env=environment, text=True
    )
    assert printed.strip() == before


def test_code_whose_file_was_edited_since_loading_does_not_pass_for_the_edit():
    Path("r.py").write_text("def f(completion): return 1")
    loaded = load_function("r.py:f", {}, "rewards.0")
    Path("r.py").write_text("def f(completion): return 1 + 5")
    assert definition(loaded, {}) != definition(load_function("r.py:f", {}, "rewards.0"), {})


def test_code_without_a_file_is_known_by_its_instructions():
    def typed(text):
        return definition(eval(f"lambda completion: {text}", {"limit": 3}), {})

    assert typed("limit + 1") == typed("limit  +  1") != typed("limit + 2")


def test_a_builtin_is_known_by_the_options_and_files_that_decide_scores():
    def named(use, **options):
        return definition(load_function(use, options, "rewards.0"), options)

    assert named("number") == named(library.rewards.number(column="answer"))
    assert named("number") not in (named("number", column="gold"), named("exact"))
    judge = {"url": "http://127.0.0.1:1/v1", "model": "m", "rubric": "Be kind."}
    assert named("judge", **judge) == named("judge", **judge, concurrency=2, retries=0)
    assert named("judge", **judge) != named("judge", **judge | {"rubric": "Be harsh."})
    for name, kind in (("a", "object"), ("b", "object"), ("c", "array")):
        Path(f"{name}.json").write_text(json.dumps({"type": kind}))
    a, b, c = (named("json", schema=f"{name}.json") for name in "abc")
    assert a == b != c


def test_a_network_is_known_by_its_weights():
    def scoring_with(model):
        return definition(lambda completion_ids: model(completion_ids), {})

    first, same, other = make_model(), make_model(), make_model(initializer_range=0.1)
    assert scoring_with(first) == scoring_with(same) != scoring_with(other)


@pytest.fixture
def still(settings):
    """A run that learns nothing, so that any gain is false."""
    Path("r.py").write_text("def f(completion): return sum(map(str.islower, completion))")
    data = {"train": settings["data"]["train"], "eval": [{"prompt": f"q{n}"} for n in range(4)]}
    keys = {"rewards": ["r.py:f"], "data": data, "optimizer": {"learning_rate": 0}}
    return settings | keys | {"evaluation": {"every": 1}, "checkpoint": {"keep": 1}}


def evaluations(run):
    return [line for line in run.metrics if "eval/reward" in line]


def add_five():
    Path("r.py").write_text(Path("r.py").read_text() + " + 5")
    return {}


CHANGES = {
    "weight": (lambda: {"rewards": [{"use": "r.py:f", "weight": 2}]}, "the rewards"),
    "source": (add_five, "the rewards"),
    "another": (lambda: {"rewards": ["r.py:f", "length"]}, "the rewards"),
    "length": (lambda: {"sampling": {"max_tokens": 20}}, "the sampling"),
    "system": (lambda: {"data": {"system": "Be brief."}}, "the training prompts and the held-out"),
    "template": (lambda: {"data": {"chat_template": "{{ messages[0].content }}"}}, "the chat"),
    "gold": (
        lambda: {"data": {"eval": [{"prompt": f"q{n}", "answer": 1} for n in range(4)]}},
        "the held-out prompts",
    ),
}


@pytest.mark.parametrize("name", quick(CHANGES, "source"))
def test_a_change_on_resuming_makes_a_new_baseline(still, name, capsys):
    change, words = CHANGES[name]
    library.train(still, steps=1)
    capsys.readouterr()
    run = library.train(still, resume=True, **change())
    printed, lines = capsys.readouterr().out, evaluations(run)
    assert [(line["step"], line.get("eval/change")) for line in lines] == [
        (0, None),
        (1, 0),
        (1, None),
        (2, 0),
    ]
    assert f"There is a change in {words}" in printed
    assert "since the new baseline at step 1, which is within noise" in printed
    assert "no checkpoint is better than the model of step 1" in printed


def test_what_changes_no_score_keeps_the_baseline(still, capsys):
    library.train(still, steps=1)
    Path("r.py").write_text("# Counts letters.\n" + Path("r.py").read_text())
    reward = {"use": f"{Path.cwd()}/r.py:f", "normalize": "group"}
    run = library.train(still, resume=True, rewards=[reward], sampling={"group_size": 2})
    assert [line["step"] for line in evaluations(run)] == [0, 1, 2]
    assert not re.search("new baseline|reads the step", capsys.readouterr().out)


@pytest.mark.slow
def test_undoing_a_change_brings_the_first_baseline_back(still):
    library.train(still, steps=1)
    interrupted(still | {"rewards": [{"use": "r.py:f", "weight": 2}]}, 1, resume=True)
    first, *_, last = evaluations(library.train(still, resume=True))
    assert (last["eval/fingerprint"], last["eval/change"]) == (first["eval/fingerprint"], 0)
    assert "eval/change_since" not in last


def scripted(settings, values, **keys):
    def reward(completions, trainer_state):
        return [values[trainer_state.global_step]] * len(completions)

    keys = {"evaluation": {"every": 1}, "checkpoint": {"keep": 1, "final": "best"}} | keys
    return with_held_out(settings, rewards=[reward], steps=len(values) - 1, **keys)


def test_the_best_checkpoint_and_patience_start_again(settings, capsys):
    patient = {"evaluation": {"every": 1, "patience": 2}}
    library.train(scripted(settings, [5, 9, 8, 7, 6, 6, 6], **patient))
    assert (
        "The best checkpoint is checkpoints/step-1, with eval/reward 9" in capsys.readouterr().out
    )
    run = library.train(scripted(settings, [0, 0, 0, 0.1, 0.3, 0.2, 0.2], **patient), resume=True)
    assert (run.metrics[-1]["step"], kept()) == (6, ["step-1", "step-4", "step-6"])
    assert json.loads(Path("run/run.json").read_text())["final_step"] == 4
    assert "checkpoints/step-4, with eval/reward 0.3" in capsys.readouterr().out


@pytest.mark.slow
def test_a_finished_run_keeps_its_best_whatever_has_changed(settings):
    library.train(scripted(settings, [0, 9, 8]))
    run = library.train(scripted(settings, [0, 1, 2]), resume=True)
    assert [line["eval/reward"] for line in evaluations(run)] == [0, 9, 8]
    assert json.loads(Path("run/run.json").read_text())["final_step"] == 1


@pytest.mark.slow
def test_neither_the_training_trend_nor_a_finding_spans_a_change(still, capsys):
    keys = still | {"evaluation": {"every": 0}, "sampling": still["sampling"] | {"max_tokens": 2}}
    library.train(keys, steps=10, data={"eval": None})
    add_five()
    run = library.train(keys, steps=20, resume=True, data={"eval": None})
    printed = capsys.readouterr().out
    assert "within noise, from 5." in printed
    assert "since the new baseline at step 10" in printed
    assert "hacking" not in {finding["kind"] for finding in run.findings}


def test_a_reward_that_moves_with_the_step_is_no_sign_of_learning(still, capsys):
    library.train(still, steps=1, rewards=[lambda completion, trainer_state: trainer_state.epoch])
    assert "may be its own and not the model's" in capsys.readouterr().out


def without_fingerprints(folder):
    """Make a run's files as they were before there were any."""
    about = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({k: v for k, v in about.items() if k != "stages"}))
    lines = library.Run(folder).metrics
    lines = [{k: v for k, v in line.items() if k != "eval/fingerprint"} for line in lines]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for each in Checkpoints(folder).readable():
        state = {k: v for k, v in each.state.items() if k != "baseline"}
        state["held_out"] = {"fingerprint": 1, "first": [[0.0]] * 4}
        (each.path / "state.json").write_text(json.dumps(_sealed(state, each.files, 1)))


def test_a_run_from_before_fingerprints_resumes_on_a_new_baseline(still, capsys):
    without_fingerprints(library.train(still, steps=1).path)
    add_five()
    assert evaluations(library.train(still, resume=True))[-1]["eval/change"] == 0
    assert "older than the fingerprints" in capsys.readouterr().out


def test_each_of_several_rewards_has_its_own_paired_change(settings, capsys):
    def high(completion_ids):
        return [sum(ids) / 999 for ids in completion_ids]

    rewards = [letter_share, {"use": high, "weight": 0}]
    first, last = evaluations(library.train(with_held_out(settings, rewards=rewards, steps=12)))
    printed = capsys.readouterr().out
    for name in ("rewards/letter_share", "rewards/high"):
        low, change, high = (last[f"eval/{end}change/{name}"] for end in ("low/", "", "high/"))
        assert change == pytest.approx(last[f"eval/{name}"] - first[f"eval/{name}"])
        assert low < change < high
        assert f"{change:+.3g}, 95% interval {low:+.3g} to {high:+.3g}" in printed


@pytest.mark.slow
def test_eval_and_a_report_of_two_runs_say_when_scores_do_not_compare(still, umbel):
    Path("held.txt").write_text("q1\nq2\n")
    keys = still | {"steps": 1, "data": still["data"] | {"eval": "held.txt"}}
    fingerprint = evaluations(library.train(keys, output="a"))[0]["eval/fingerprint"]
    library.train(keys, output="b", seed=1)
    assert "do not compare" not in umbel("report", "a", "b")[1] + (printed := umbel("eval", "a")[1])
    assert f"fingerprint is {fingerprint}" in printed
    add_five()
    assert "do not compare" in umbel("eval", "a")[1]
    library.train(keys, output="c")
    assert "differ in the rewards, so their training and held-out" in umbel("report", "a", "c")[1]


@pytest.mark.slow
def test_several_processes_agree_on_a_new_baseline(still):
    Path("c.toml").write_text(tomli_w.dumps(still | {"distributed": {"strategy": "fsdp"}}))
    library.train("c.toml", steps=1)
    for keys in (["steps=2"], ["steps=3", "rewards.0.weight=2"]):
        process = torchrun(2, "-m", "umbel", "train", "c.toml", "--resume", *keys)
        assert "Run finished" in (printed := process.communicate()[0]), printed
    found = [
        (line["step"], line.get("eval/change_since")) for line in evaluations(library.Run("run"))
    ]
    assert found == [(0, None), (1, None), (2, None), (2, 2), (3, 2)]
