"""Rows that bring their own scored completions, for training without a sampler or a reward."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from umbel.config.data import DataConfig
from umbel.data.prompts import LengthLimit
from umbel.data.rows import Rows
from umbel.data.views import SelectedRows
from umbel.errors import InputError, brief
from umbel.groups import Completion, Prompt, Row, ScoredGroup

COLUMNS = "completions", "responses", "scores"
_SHAPES = '{"prompt", "completions": [{"text", "score"}]} or {"prompt", "responses", "scores"}'


class Entry(NamedTuple):
    text: str
    score: float | None
    truncated: bool


def looks_scored(row: Row) -> bool:
    try:
        return bool(_entries(row, ""))
    except InputError:
        return False


def checked_groups(rows: Rows, for_training: bool, note: Callable[[str], None]) -> Rows:
    """Raise unless every row is a group. Those that a run logged as held out are not trained on."""
    if set(COLUMNS).isdisjoint(rows.columns):
        raise InputError(
            f"rewards: there is none, and {rows.place(0)} has no scored completions (found "
            f'{rows.columns}). Add a reward, such as [[rewards]] use = "rewards.py:name", or give '
            f"rows as {_SHAPES}."
        )
    kept = []
    for index in range(len(rows)):
        row = rows[index]
        if not (for_training and row.get("split") == "eval" and "step" in row):
            _entries(row, rows.place(index))
            kept.append(index)
    if len(kept) == len(rows):
        return rows
    if not kept:
        raise InputError(f"{rows.place(0)}: all groups here were held out. Name training groups.")
    note(f"data.train: {len(rows) - len(kept):,} groups are a run's held-out ones, and left out.")
    return SelectedRows(rows, np.array(kept))


class Cutter:
    """The length limits of completions that come with the data."""

    def __init__(self, limit: LengthLimit, config: DataConfig) -> None:
        self._limit, self._cut_at = limit, config.max_sequence_tokens
        if self._cut_at and self._cut_at > (limit.context_tokens or math.inf):
            raise InputError(
                f"data.max_sequence_tokens: the model takes only {limit.context_tokens}. Lower it."
            )

    def room(self, prompt: Prompt) -> int | None:
        """How many of a completion's tokens are kept, if not all."""
        self._limit.check(prompt)
        if self._cut_at and len(prompt.ids) >= self._cut_at:
            raise InputError(
                f"{prompt.place}: the prompt alone has {len(prompt.ids)} tokens, which fills "
                "data.max_sequence_tokens. Raise that, or skip it with data.max_prompt_tokens."
            )
        return self._cut_at and self._cut_at - len(prompt.ids)

    def check(self, group: ScoredGroup) -> None:
        prompt = group.prompt
        longest = len(prompt.ids) + max(len(each.ids) for each in group.completions)
        if (context := self._limit.context_tokens) and longest > context:
            raise InputError(
                f"{prompt.place}: a completion and its prompt have {longest} tokens, but the model "
                f"takes {context}. Shorten it, or cut such ones: data.max_sequence_tokens = "
                f"{context}."
            )


class Reader(Protocol):
    """Makes a group from a prompt whose row brings the completions."""

    def check(self, prompt: Prompt) -> None: ...

    def group(self, prompt: Prompt) -> ScoredGroup: ...

    def count_cut(self, group: ScoredGroup) -> int: ...


class GroupReader:
    """Tokenises a row's scored completions, each apart from the prompt."""

    def __init__(self, tokenizer: Any, limit: LengthLimit, config: DataConfig) -> None:
        self._tokenizer, self._add_eos = tokenizer, config.add_eos
        if tokenizer.eos_token_id is None and config.add_eos:
            raise InputError("model.tokenizer: it has no EOS to end completions with. Give it one.")
        self._cutter = Cutter(limit, config)

    def check(self, prompt: Prompt) -> None:
        self._cutter.check(self.group(prompt))

    def group(self, prompt: Prompt) -> ScoredGroup:
        entries = _entries(prompt.row, prompt.place)
        completions = tuple(self._completion(entry, prompt) for entry in entries)
        scores = tuple(entry.score for entry in entries)
        return ScoredGroup(prompt, completions, scores, scores, {})

    def count_cut(self, group: ScoredGroup) -> int:
        """How many of its completions `data.max_sequence_tokens` shortened."""
        pairs = zip(_entries(group.prompt.row, ""), group.completions, strict=True)
        cut = (len(each.ids) < len(self._ids(entry)) for entry, each in pairs if each.truncated)
        return sum(cut)

    def _completion(self, entry: Entry, prompt: Prompt) -> Completion:
        whole = self._ids(entry)
        if not whole:
            raise InputError(f"{prompt.place}: a completion has no text and no EOS. Remove it.")
        ids = tuple(whole[: self._cutter.room(prompt)])
        truncated = entry.truncated or len(ids) < len(whole)
        ending: Any = "length" if truncated else "eos"
        return Completion(ids, entry.text, ending, (True,) * len(ids), (), None)

    def _ids(self, entry: Entry) -> list[int]:
        ids = self._tokenizer(entry.text, add_special_tokens=False, verbose=False)["input_ids"]
        ends = [] if entry.truncated or not self._add_eos else [self._tokenizer.eos_token_id]
        return ids if ids[-1:] == ends else ids + ends


def _entries(row: Row, place: str) -> list[Entry]:
    listed, texts, scores = (row.get(column) for column in COLUMNS)
    if listed is not None and texts is not None:
        raise InputError(f"{place}: it has both `completions` and `responses`. Keep one.")
    if isinstance(texts, list) and isinstance(scores, list):
        if len(texts) != len(scores):
            raise InputError(
                f"{place}: {len(texts)} responses, but {len(scores)} scores. Give each one a score."
            )
        listed = [{"text": t, "score": s} for t, s in zip(texts, scores, strict=True)]
    if not isinstance(listed, list):
        found = {column: row[column] for column in COLUMNS if column in row}
        raise InputError(f"{place}: no scored completions, found {brief(found)}. Write {_SHAPES}.")
    if len(listed) < 2:
        raise InputError(
            f"{place}: a group of {len(listed)}, but a group needs two completions to compare. "
            "Add one, or remove the row."
        )
    return [_entry(item, f"{place}, completion {n}") for n, item in enumerate(listed, 1)]


def _entry(item: Any, place: str) -> Entry:
    if not isinstance(item, dict) or not isinstance(item.get("text"), str):
        raise InputError(f'{place}: found {brief(item)}. Write {{"text": "...", "score": 1.0}}.')
    if item.get("episode"):
        raise InputError(
            f"{place}: it is an episode, and offline training takes single turns. Remove the row."
        )
    try:
        item["text"].encode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: the text holds half a character. Remove it.") from None
    score, truncated = item.get("score"), item.get("truncated")
    if not isinstance(truncated, bool | None):
        raise InputError(f"{place}: truncated is {brief(truncated)}. Write true or false.")
    if score is None:
        if "score" in item and "advantage" in item:  # umbel's own record of an unscored one
            return Entry(item["text"], None, bool(truncated))
        raise InputError(f"{place}: the score is missing. Give it one, or remove the completion.")
    if isinstance(score, bool) or not isinstance(score, int | float) or not abs(score) < 1e30:
        raise InputError(f"{place}: the score is {brief(score)}. Write a finite number, unquoted.")
    return Entry(item["text"], float(score), bool(truncated))
