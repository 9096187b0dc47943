"""Several sources, each with its own weight, template, rewards, metrics and verdict."""

import json
from collections import Counter
from pathlib import Path

import pytest

import umbel
from tests.conftest import letter_share
from tests.test_compat_scripts import SMALL
from tests.test_resume import assert_same_run, interrupted
from umbel import InputError
from umbel.compat.trl import GRPOConfig, GRPOTrainer


def digits(completion, number):
    return sum(map(str.isdigit, completion)) / max(1, len(completion))


def words(count=6):
    return [{"word": f"w{n}"} for n in range(count)]


def numbers(count=30):
    return [{"number": n} for n in range(count)]


def sources(first=(), second=()):
    return [
        {"path": words(), "name": "words", "prompt": "say {word}", "rewards": ["letter_share"]}
        | dict(first),
        {"path": numbers(), "name": "numbers", "prompt": "add {number}", "rewards": ["digits"]}
        | dict(second),
    ]


@pytest.fixture
def keys(settings):
    return settings | {
        "data": {"train": sources({"weight": 3}, {"weight": 1})},
        "rewards": [letter_share, digits],
        "sampling": {"prompts": 4, "group_size": 4, "max_tokens": 6},
    }


def drawn(run, split="train"):
    return [line["row"] for line in run.completions if line["split"] == split]


def test_every_step_has_each_sources_share_and_each_source_its_own_epochs(keys):
    rows = drawn(umbel.train(keys, steps=4))
    assert [sum("word" in row for row in rows[n : n + 4]) for n in range(0, 16, 4)] == [3] * 4
    own = [row["word"] for row in rows if "word" in row]
    assert sorted(own[:6]) == sorted(own[6:]) == [row["word"] for row in words()]
    assert own[:6] != own[6:]


def test_a_weight_is_by_default_the_size_which_is_said_if_another_has_one(keys, capsys):
    rows = drawn(umbel.train(keys | {"data": {"train": sources()}}, steps=9))
    assert sorted(map(str, rows)) == sorted(map(str, words() + numbers()))
    assert "weight is not set" not in capsys.readouterr().out
    umbel.train(keys | {"data": {"train": sources({"weight": 10})}}, output="other")
    assert "30, which makes 75.0% of the prompts" in " ".join(capsys.readouterr().out.split())


def test_a_reward_sees_only_its_sources_and_is_judged_only_on_them(keys):
    run = umbel.train(keys, steps=1)
    by_source = {"words": [], "numbers": []}
    for line in run.completions:
        source, own = ("words", "letter_share") if "word" in line["row"] else ("numbers", "digits")
        for each in line["completions"]:
            given = {name: score for name, score in each["rewards"].items() if score is not None}
            assert given == {own: each["score"]}
            by_source[source].append(each["score"])
    (line,) = run.metrics
    for source, scores in by_source.items():
        assert line[f"sources/{source}/reward"] == pytest.approx(sum(scores) / len(scores))
    assert line["flat_groups/letter_share"] == line["sources/words/flat_groups"] == 0


def test_each_source_is_held_out_by_itself_and_a_small_one_is_not_crowded_out(keys):
    def held_out(output, **more):
        run = umbel.train(keys, steps=1, output=output, **more)
        assert not [row for row in drawn(run, "eval") if row in drawn(run)]
        return Counter(next(iter(row)) for row in drawn(run, "eval"))

    assert held_out("a", data={"eval_share": 1 / 3}) == {"word": 4, "number": 20}
    assert held_out("b", data={"eval_share": 5}) == {"word": 4, "number": 6}
    few = {"data": {"eval_share": 0.5}, "evaluation": {"max_prompts": 8}}
    assert held_out("c", **few) == {"word": 6, "number": 10}


def test_a_source_that_gets_worse_while_the_mean_rises_is_a_finding(keys, capsys):
    def no_letters(completion):
        return -0.1 * letter_share([completion])[0]

    train = sources({"weight": 3}, {"weight": 1, "rewards": ["no_letters"]})
    held_out = [{key: each[key] for key in ("path", "name", "prompt")} for each in train]
    held_out[1]["path"] = numbers(6)
    keys |= {"rewards": [letter_share, no_letters], "data": {"train": train, "eval": held_out}}
    keys["objective"] = {"scale": "none"}  # so that the small reward loses
    run = umbel.train(keys, steps=20)
    last = run.metrics[-1]
    assert last["eval/high/change/sources/numbers/reward"] < 0 < last["eval/low/change"]
    assert last["eval/sources/numbers/reward"] == pytest.approx(last["eval/rewards/no_letters"])
    (finding,) = (each for each in run.findings if each["kind"] == "source_worse")
    assert finding["subject"] == "numbers" and "data.train.1.weight" in finding["fix"].lower()
    printed = capsys.readouterr().out
    assert "On words, reward rose" in printed and "On numbers, reward fell" in printed
    unchecked = umbel.train(keys | {"data": {"train": train}}, steps=30, output="unchecked")
    assert [f["subject"] for f in unchecked.findings if f["kind"] == "source_worse"] == ["numbers"]


@pytest.mark.parametrize("streaming", [False, True])
def test_files_and_streams_are_named_after_their_files_and_resume_exactly(keys, streaming):
    train = sources({"weight": 2.5, "streaming": streaming}, {"weight": 1})
    for source in train:
        path = Path(f"{source.pop('name')}.jsonl")
        path.write_text("".join(f"{json.dumps(row)}\n" for row in source["path"]))
        source["path"] = str(path)
    keys |= {"data": {"train": train, "eval_share": 4}, "steps": 5}
    whole = umbel.train(keys, output="whole")
    assert {"eval/sources/words/reward", "eval/sources/numbers/greedy"} <= whole.metrics[0].keys()
    interrupted(keys, 2)
    assert_same_run(umbel.train(keys, resume=True), whole)
    assert whole.evaluate()["eval/sources/words/reward"] is not None


def test_an_environments_own_reward_counts_whatever_its_source_lists(keys):
    class Game:
        def reset(self, **row):
            pass

        def step(self, text):
            return "", 2.0, True

    train = sources({"environment": {"use": Game}})
    (line,) = umbel.train(keys | {"data": {"train": train}}, steps=1).metrics
    assert line["sources/words/reward"] >= 2 > line["sources/numbers/reward"]


def test_check_tries_every_source_and_blames_the_right_reward(keys):
    train = sources({"weight": 100}, {"weight": 1, "rewards": ["exact"], "prompt": "guess"})
    keys |= {"data": {"train": train}}
    keys["rewards"] = [letter_share, {"use": "exact", "options": {"column": "number"}}]
    seen = [problem.seen for problem in umbel.check(keys).problems]
    assert [
        text for text in seen if "reward 'exact' gives no signal. The gold answer earns" in text
    ]
    assert not [text for text in seen if "'letter_share' gives no signal" in text]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": sources({"rewards": ["letter"]})}, r"train.0.rewards: .*mean 'letter_share'"),
        ({"train": sources({"rewards": ["digits", "letter_share"]})}, "no column 'number'"),
        ({"train": sources((), {"rewards": ["letter_share"]})}, "no source lists 'digits'"),
        ({"train": sources({"path": lambda: (yield {"word": "a"})})}, "train.0.weight: it is not"),
        ({"train": sources(), "eval_share": 20}, "10 of 6 rows of data.train.0 leaves none"),
        ({"train": sources(), "eval": sources({"weight": 2})}, "eval.0.weight"),
    ],
)
def test_a_mixture_that_cannot_work_is_refused(keys, data, message):
    with pytest.raises(InputError, match=message):
        umbel.train(keys | {"data": data})


@pytest.mark.filterwarnings("ignore")
def test_trls_dict_of_evaluation_sets_is_logged_under_each_name(model_folder):
    sets = {"short": [{"prompt": "a"}, {"prompt": "b"}], "long_ones": [{"prompt": "c d e"}] * 3}
    fields = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 2}
    fields |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_long_ones_reward"}
    rows = [{"prompt": str(n)} for n in range(8)]
    trainer = GRPOTrainer(
        model_folder, letter_share, GRPOConfig("run", **SMALL | fields), rows, sets
    )
    trainer.train()
    logged = [line for line in trainer.state.log_history if "eval_short_reward" in line]
    own = [line for line in umbel.Run("run").metrics if "eval/reward" in line][-len(logged) :]
    for theirs, ours in zip(logged, own, strict=True):
        for name in sets:
            reward = pytest.approx(ours[f"eval/sources/{name}/reward"])
            assert theirs[f"eval_{name}_reward"] == reward
            assert theirs[f"eval_{name}_rewards/letter_share/mean"] == reward
    assert trainer.state.best_metric == max(line["eval_long_ones_reward"] for line in logged)
