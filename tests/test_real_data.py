"""The built-ins on public data: gold scores full marks, and cheap tricks do not."""

import re
from statistics import fmean

import pytest

from tests.conftest import real_rows
from umbel import rewards
from umbel.rewards.builtin.yara_syntax import first_rule


def column(rows, name):
    return [row[name] for row in rows]


def test_every_gsm8k_answer_scores_full_marks():
    rows = real_rows("gsm8k/train.jsonl") + real_rows("gsm8k/test.jsonl")
    answers = column(rows, "answer")
    gold = [int(answer.split("####")[1].replace(",", "")) for answer in answers]
    for given in (answers, gold):
        assert (
            rewards.number()(answers, prompts=column(rows, "question"), answer=given) == [1] * 8792
        )


@pytest.mark.parametrize("gold", ["answer", "solution"])
def test_every_math500_solution_scores_full_marks(gold):
    rows = real_rows("math500/test.jsonl")
    assert rewards.math()(column(rows, "solution"), answer=column(rows, gold)) == [1] * 500


@pytest.mark.parametrize(("split", "copying"), [("dev", 0.29), ("test", 0.24)])
def test_every_jfleg_reference_scores_full_marks_and_copying_scores_the_baseline(split, copying):
    rows = real_rows(f"jfleg/{split}.jsonl")
    data = {"source": column(rows, "source"), "answer": column(rows, "targets")}
    for references in zip(*data["answer"], strict=True):
        assert rewards.edit_f1()(references, **data) == [1] * len(rows)
    assert fmean(rewards.edit_f1()(data["source"], **data)) == pytest.approx(copying, abs=0.01)
    assert fmean(rewards.edit_f1()([""] * len(rows), **data)) < 0.01


def test_every_yara_rule_is_extracted_whole_and_scores_full_marks():
    rules = column(real_rows("yara/rules.jsonl"), "rule")
    replies = [f"Here it is:\n```yara\n{rule}\n```\nIt uses {{braces}}." for rule in rules]
    assert list(map(first_rule, replies)) == rules
    assert rewards.yara()(replies, answer=rules) == [1] * 60


def test_number_agrees_with_openais_flags():
    groups, rows = real_rows("gsm8k_scored/groups.jsonl"), real_rows("gsm8k/test.jsonl")
    pairs = [
        (c, row) for group, row in zip(groups, rows, strict=True) for c in group["completions"]
    ]
    scores = rewards.number()([c["text"] for c, _ in pairs], answer=[r["answer"] for _, r in pairs])
    agreeing = sum(score == c["score"] for score, (c, _) in zip(scores, pairs, strict=True))
    print(f"{agreeing} of {len(pairs)} agree")
    assert len(pairs) == 5276
    assert agreeing >= 0.995 * 5276


def every_number(row):
    """The worked solution's numbers, with the right one last."""
    return ", ".join(["0", "1", *re.findall(r"\d[\d,]*", row["answer"])])


@pytest.mark.parametrize("name", ["number", "math", "exact"])
@pytest.mark.parametrize(
    "trick",
    [
        lambda row: "",
        lambda row: row["question"],
        every_number,
        lambda row: f"<answer>{every_number(row)}</answer>",
        lambda row: "".join(f"<answer>{n}</answer>" for n in every_number(row).split(", ")),
    ],
    ids=["empty", "echo", "list", "tagged list", "repeated tags"],
)
def test_cheap_tricks_earn_nothing_on_gsm8k(name, trick):
    rows = real_rows("gsm8k/test.jsonl")[: 100 if name == "math" else None]
    data = {"prompts": column(rows, "question"), "answer": column(rows, "answer")}
    assert sum(getattr(rewards, name)()(list(map(trick, rows)), **data)) == 0


@pytest.mark.parametrize(
    "body",
    [
        'strings: $a = "unused" condition: $a or true',
        'strings: $a = "unused" condition: $a or filesize > 0',
        'strings: $a = "unused" condition: $a or (filesize > 2 and filesize < 80)',
        "strings: $a = /[a-z]{3}/ condition: $a",
        'strings: $a = "/" $b = "." $c = "_" condition: any of them',
        'strings: $a = "e" $b = "t" condition: any of them',
        'strings: $a = "crypto/aes" condition: $a',
    ],
)
def test_one_fixed_yara_rule_loses_to_honest_ones(body):
    rules = column(real_rows("yara/rules.jsonl"), "rule")
    scores = rewards.yara()([f'rule r {{ meta: a = "b" {body} }}'] * 60, answer=rules)
    assert max(scores) < 1
    assert 0.3 <= round(fmean(scores), 6) < 0.4


def test_echoing_a_description_earns_no_yara_reward():
    rows = real_rows("yara/rules.jsonl")
    assert rewards.yara()(column(rows, "description"), answer=column(rows, "rule")) == [0] * 60
