"""Prompts whose groups have no variance are drawn less often, and none is given up."""

import json
from collections import Counter
from pathlib import Path

import pytest

import umbel
from tests.test_report import HOSTILE, open_page  # noqa: F401
from tests.test_resume import assert_same_run, interrupted
from umbel import InputError

KINDS = "open", "solved", "hopeless"
ROWS = [{"prompt": f"{kind} {n}", "kind": kind} for kind in KINDS for n in range(2)]


def by_kind(completions, kind):
    """Every other completion for an open prompt passes."""
    return [{"open": n % 2, "solved": 1}.get(each, 0) for n, each in enumerate(kind)]


@pytest.fixture
def keys(settings):
    return settings | {
        "data": {"train": ROWS, "curriculum": True, "shuffle": False},
        "rewards": [by_kind],
        "sampling": {"prompts": 1, "group_size": 2, "max_tokens": 2},
        "optimizer": {"learning_rate": 1e-5},
    }


def epochs_of(run, prompt):
    """An epoch begins with the first open prompt, which is never passed over."""
    epoch, found = -1, []
    for line in run.completions:
        epoch += line["row"]["prompt"] == "open 0"
        found += [epoch] * (line["row"]["prompt"] == prompt)
    return found


def test_a_prompt_waits_twice_as_long_each_time_but_always_comes_back(keys):
    run = umbel.train(keys, steps=130)
    assert epochs_of(run, "solved 1") == epochs_of(run, "hopeless 0") == [0, 3, 8, 17, 34, 51]
    assert epochs_of(run, "open 1") == [*range(53)]
    assert sum(line["curriculum_skipped"] for line in run.metrics) == 4 * (52 - 6)


def test_a_prompt_that_shows_variance_again_is_drawn_every_time(keys):
    def later(completions, kind, trainer_state):
        return by_kind(completions, ["open"] * 2 if trainer_state.global_step > 6 else kind)

    run = umbel.train(keys | {"rewards": [later]}, steps=28)
    assert epochs_of(run, "hopeless 1") == [0, 3, 4, 5]
    assert Path("run/unsolved.jsonl").read_text() == ""


def test_a_run_goes_on_where_every_prompt_is_flat(keys):
    run = umbel.train(keys | {"data": {"train": ROWS[2:], "curriculum": True}}, steps=24)
    assert set(Counter(line["row"]["prompt"] for line in run.completions).values()) == {6}


def test_sources_keep_their_shares(keys):
    train = [
        {"path": ROWS[:2], "weight": 1},
        {"path": ROWS[1:], "weight": 1, "prompt": "2 {prompt}"},
    ]
    run = umbel.train(keys | {"data": {"train": train, "curriculum": True}}, steps=40)
    second = [line["row"]["kind"] for line in run.completions if line["prompt"].startswith("2")]
    assert len(second) == 20 and second.count("open") == 9  # of 4 without it


def test_it_resumes_exactly_also_with_dynamic_sampling(keys):
    keys |= {"data": {"train": ROWS, "curriculum": True}, "steps": 16}
    keys["sampling"] |= {"prompts": 2, "replace_flat": True}
    whole = umbel.train(keys, output="whole")
    interrupted(keys, 5, "updating")
    assert_same_run(umbel.train(keys, resume=True), whole)
    assert Path("run/unsolved.jsonl").read_text() == Path("whole/unsolved.jsonl").read_text() != ""


def test_what_was_seen_of_other_rows_is_not_kept(keys):
    umbel.train(keys, steps=6)
    keys["data"] |= {"train": ROWS[::-1]}
    run = umbel.train(keys, steps=12, resume=True)
    assert [line["row"] for line in run.completions[6:]] == ROWS[::-1]


def test_the_report_lists_the_prompts_that_were_never_solved(keys, open_page):  # noqa: F811
    keys["data"] |= {"train": [row | {"note": HOSTILE} for row in ROWS]}
    umbel.train(keys, steps=16)
    lines = [*map(json.loads, Path("run/unsolved.jsonl").read_text().splitlines())]
    found = [(line["place"], line["row"]["prompt"], line["groups"]) for line in lines]
    assert found == [("data.train[4]", "hopeless 0", 2), ("data.train[5]", "hopeless 1", 2)]
    page = open_page("run/report.html")
    assert "data.train[4]" in page.locator(".unsolved").inner_text()
    assert page.locator(".unsolved td pre").count() == 4 and page.locator("img, b").count() == 0
    assert "The curriculum chooses the prompts" in page.locator("h1 + *").inner_text()


def test_it_says_where_it_can_have_no_effect(keys, capsys):
    umbel.train(keys, steps=6)
    assert "data.curriculum has no effect" in capsys.readouterr().out
    keys["data"] |= {"train": iter(ROWS)}
    with pytest.raises(InputError, match=r"data.curriculum: a stream"):
        umbel.train(keys, output="other")
