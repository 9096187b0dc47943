"""A warm start's examples: a prompt and its target, as a group of one completion.

Turns are joined as in an episode, so the model trains on the very tokens that it would have read
had it sampled those turns itself.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

from umbel.config.data import DataConfig
from umbel.data.calls import with_read_calls
from umbel.data.chat import Chat, Dialogue
from umbel.data.conversations import as_turns, text_of, without_images
from umbel.data.prompts import LengthLimit
from umbel.data.scored import Cutter
from umbel.data.targets import check_turns
from umbel.errors import InputError
from umbel.groups import Completion, Messages, Prompt, ScoredGroup

_REASONING = "reasoning_content", "reasoning", "thinking"


class ExampleReader:
    def __init__(
        self,
        chat_for: Callable[[Prompt], Chat],
        limit: LengthLimit,
        config: DataConfig,
        warn: Callable[[str], None],
    ) -> None:
        self._chat_for, self._cutter, self._warn = chat_for, Cutter(limit, config), warn

    def check(self, prompt: Prompt) -> None:
        if prompt.target:
            group = self.group(prompt)
            self._cutter.check(group)
            if not any(group.completions[0].trained_mask):
                raise InputError(f"{prompt.place}: no token is left to train on. Remove the row.")

    def group(self, prompt: Prompt) -> ScoredGroup:
        assert prompt.target
        head, turns = prompt.with_system, list(prompt.target)
        if prompt.trains_own_turns and not isinstance(head, str):
            roles = [turn["role"] for turn in head]
            asked = roles.index("user") if "user" in roles else len(roles)
            if "assistant" in roles[asked:]:
                first = roles.index("assistant", asked)
                head, turns = head[:first], head[first:] + turns
        while turns[0]["role"] != "assistant":
            head = [*as_turns(head), turns.pop(0)]
        check_turns(turns, prompt.place)
        if any(without_images(each.get("content")) != each.get("content") for each in turns):
            raise InputError(
                f"{prompt.place}: an image follows the last user's turn, but a warm start reads "
                "images only up to there. Move it into a user's turn."
            )
        has_calls = any(turn.get("tool_calls") for turn in turns)
        opened = replace(prompt, with_system=head)
        dialogue = self._chat_for(prompt).begin(opened, prompt.tools, has_calls=has_calls)
        ids, mask = self._tokens(dialogue, turns)
        kept = self._cutter.room(dialogue.prompt)
        ending: Any = "length" if len(ids[:kept]) < len(ids) else "eos"
        is_plain = len(turns) == 1 and not has_calls
        text = text_of(turns[0]) if is_plain else dialogue.decode(ids)
        completion = Completion(tuple(ids[:kept]), text, ending, tuple(mask[:kept]), (), None)
        return ScoredGroup(dialogue.prompt, (completion,), (None,), (None,), {})

    def count_cut(self, group: ScoredGroup) -> int:
        return group.completions[0].truncated

    def _tokens(self, dialogue: Dialogue, turns: Messages) -> tuple[list[int], list[bool]]:
        ids: list[int] = []
        mask: list[bool] = []
        turn: dict[str, Any] = {}
        for is_own, run in groupby(turns, lambda each: each["role"] == "assistant"):
            if is_own:
                turn = _with_call_ids(with_read_calls(next(run), dialogue.prompt.place))
                piece = dialogue.written(turn, ids)
                self._note_lost_reasoning(turn, dialogue.decode(piece))
            else:
                piece = list(dialogue.after_turn(ids, turn, list(run)))
            ids += piece
            mask += [is_own and turn.get("weight") != 0] * len(piece)
        return ids, mask

    def _note_lost_reasoning(self, turn: dict[str, Any], written: str) -> None:
        for key in _REASONING:
            if isinstance(turn.get(key), str) and turn[key].strip() not in written:
                self._warn(
                    f"The chat template leaves out an assistant turn's {key!r}, so it is not "
                    "trained on. If it should be, move it into `content` with a data.transform."
                )


def _with_call_ids(turn: dict[str, Any]) -> dict[str, Any]:
    """Those that calls have in an episode."""
    calls = [each | {"id": f"call{n:05}"} for n, each in enumerate(turn.get("tool_calls", ()))]
    return turn | {"tool_calls": calls} if calls else turn
