"""Score the gold answer itself, to tell a task that is too hard from a reward that cannot pay."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from umbel.commands.checking.probing import RewardProber
from umbel.data.conversations import all_text
from umbel.errors import InputError, brief
from umbel.evaluation.definition import definition
from umbel.groups import Group, Prompt, Row, ScoredGroup
from umbel.monitoring.metrics import mean_score, scored_by, scores_of, zero_variance_share
from umbel.rewards.builtin.base import Builtin
from umbel.rewards.columns import MISSING, reach
from umbel.rewards.reward import Reward

_GOLD_NAME = re.compile(r"answer|solution|target|label|gold|truth|reference|expected|output", re.I)
_FORMS = (
    "{}",
    "\\boxed{{{}}}",
    "<answer>{}</answer>",
    "#### {}",
    "The answer is {}.",
    "Answer: {}",
    "<think>\nSo.\n</think>\n<answer>\n{}\n</answer>",
    "<reasoning>\nSo.\n</reasoning>\n<answer>\n{}\n</answer>\n",
)
_MOST_GROUPS, _MOST_TAGS = 4, 8


@dataclass(frozen=True)
class GoldProbe:
    reward: str
    column: str
    value: str  # one row's, with its type
    written: str  # that row's answer in the form that earned most
    score: float | None
    earns: bool  # more than the model's worst answers do


def probe_gold(groups: Sequence[ScoredGroup], prober: RewardProber) -> list[GoldProbe]:
    """For each reward that has a gold column, and that the model earns nothing from."""
    found = []
    for reward in (each for each in prober.scorer.rewards if each.config.weight > 0):
        own = scored_by(groups, reward.name)
        earned = max(scores_of(own, reward.name), default=0)
        if earned > 0 or zero_variance_share(own, reward.name) != 1:
            continue
        tries = (
            _try(reward.name, column, form, own, prober)
            for column in _gold_columns(reward, own)
            for form in (*_FORMS, *_forms_asked_for(own[0].prompt))
        )
        first = None
        for gold in filter(None, tries):
            first = gold if gold.earns else first or gold
            if gold.earns:
                break
        found += [first] if first else []
    return found


def _try(
    name: str, column: str, form: str, groups: Sequence[ScoredGroup], prober: RewardProber
) -> GoldProbe | None:
    tried = [g for g in groups if _cell(g.prompt.row, column) is not None][:_MOST_GROUPS]
    values = [_cell(group.prompt.row, column) for group in tried]
    texts = [form.format(_as_answer(value, bare=form == _FORMS[0])) for value in values]
    pairs = [
        Group(group.prompt, (group.completions[0], prober.answer(group.prompt, text)))
        for group, text in zip(tried, texts, strict=True)
    ]
    with suppress(InputError):  # a reward may fail on a form that it never meets
        found = [group.rewards[name] for group in prober.score(pairs)]
        earns = any(gold is not None and gold > (real or 0) + 1e-9 for real, gold in found)
        mean = mean_score(gold for _, gold in found)
        value = f"{type(values[0]).__name__} {brief(values[0])}"
        return GoldProbe(name, column, value, texts[0], mean, earns)
    return None


def _forms_asked_for(prompt: Prompt) -> list[str]:
    """The gold answer in each pair of tags that the prompt shows, after the tags before those."""
    text = all_text(prompt.with_system)
    tags = list(dict.fromkeys(re.findall(r"</?[A-Za-z][\w-]*>", text)))[:_MOST_TAGS]
    return [
        f"{before}{tag}{{}}{closing}"
        for number, tag in enumerate(tags)
        if (closing := tag.replace("<", "</")) in tags
        for before in dict.fromkeys(["", "So.".join(tags[:number])])
    ]


def _gold_columns(reward: Reward, groups: Sequence[ScoredGroup]) -> list[str]:
    """The columns that the reward names, as an argument or in its code, and that look like gold."""
    if isinstance(reward.function, Builtin) and reward.function.__name__ == "code":
        return []  # its column holds tests, which are no answer
    source = definition(reward.function, reward.config.options)
    prompt = groups[0].prompt
    named = [*sorted(reward.columns), *(c for c in prompt.row if f"'{c}'" in source)]
    named += [value for value in reward.config.options.values() if isinstance(value, str)]
    columns = [
        column
        for column in dict.fromkeys(named)
        if column != "prompt" and any(_cell(g.prompt.row, column) is not None for g in groups)
    ]
    likely = [column for column in columns if _GOLD_NAME.search(column)]
    return likely or [c for c in columns if str(_cell(prompt.row, c)) not in prompt.text][:2]


def _cell(row: Row, column: str) -> Any:
    if (value := reach(row, column)) is MISSING:
        return None
    if isinstance(value, dict) and "ground_truth" in value:
        return value["ground_truth"]
    return value


def _as_answer(value: Any, bare: bool) -> str:
    if isinstance(value, list) and value and isinstance(value[0], str):  # any of them is right
        value = value[0]
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value) if bare else str(value).rpartition("####")[2].strip()
