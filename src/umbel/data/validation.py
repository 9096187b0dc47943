"""Check that prompts keep all of the user's words, and do not leak the gold answer."""

import re
from collections.abc import Callable, Collection, Iterator

from umbel.data.answer_leaks import find_leak, gold_columns
from umbel.data.conversations import as_turns, text_of
from umbel.data.encoding import Encoder
from umbel.data.formatting import ROWS_CHECKED
from umbel.data.media import MediaCheck
from umbel.data.source import Source
from umbel.data.split_names import HELD_OUT
from umbel.errors import InputError, brief
from umbel.groups import Prompt
from umbel.images import has_images

_ROWS_SAMPLED = 200
_WITH_IMAGES = 8  # in a row are enough, as each takes a while to decode


class PromptValidator:
    def __init__(
        self,
        encoder: Encoder,
        media: MediaCheck,
        scored_by: Collection[str],
        warn: Callable[[str], None],
    ) -> None:
        """`scored_by` are the columns that rewards are told hold the gold answer."""
        self._encoder, self._media, self._scored_by, self._warn = encoder, media, scored_by, warn
        self._has_warned = False

    def check_source(self, source: Source) -> None:
        """Before training, check a sample of its rows. `check` gets each row as it comes up."""
        rows, prompts, errors = source.rows, [], []
        sampled = range(0, len(rows), -(-len(rows) // _ROWS_SAMPLED))
        early = range(min(len(rows), ROWS_CHECKED) if self._media.suspects(rows.columns) else 0)
        suspect = (index for index in early if self._media.held_in(rows[index]))
        for index in sorted({*sampled, *(i for _, i in zip(sampled, suspect, strict=False))}):
            row, place = rows[index], rows.place(index)
            try:
                prompt = self._encoder.encode_row(source.formatter, row, place)
                self._check_words(prompt)
            except InputError as error:
                errors.append(error)
                continue
            self._check_media(prompt, source)
            prompts.append(prompt)
            if sum(has_images(each.ids) for each in prompts[-_WITH_IMAGES:]) == _WITH_IMAGES:
                break
        if not prompts:
            raise errors[0]
        gold = gold_columns(rows.columns, source.reward_columns, self._scored_by)
        if found := find_leak(prompts, gold, source.formatter.columns):
            self._warn(found)
        warnings: dict[str, str] = {}
        for prompt in prompts:
            for warning in self._warnings(prompt, source):
                warnings.setdefault(warning, prompt.place)
        for warning, place in warnings.items():
            self._warn(f"{place}: {warning}")

    def check(self, prompt: Prompt, source: Source) -> None:
        self._check_words(prompt)
        self._check_media(prompt, source)

    def _check_media(self, prompt: Prompt, source: Source) -> None:
        self._media.check(prompt, source.formatter.columns, source.tools_column)

    def _warnings(self, prompt: Prompt, source: Source) -> Iterator[str]:
        row = {name: v for name, v in prompt.row.items() if name not in self._media.ignored}
        is_logged = "step" in row  # a run's own held-out groups are left out elsewhere
        if source.trains and not is_logged and str(row.get("split")).lower() in HELD_OUT:
            yield (
                f"its column 'split' says {row['split']!r}, but it is in data.train. If it is to "
                "be held out, drop such rows with a data.transform."
            )
        if isinstance(prompt.given, str) and prompt.given:
            opening = prompt.text.rpartition(prompt.given.strip() or prompt.given)[2].strip()
            if len(opening) > 5 and prompt.given.rstrip().endswith(opening):
                yield (
                    "the prompt has been through a chat template already, and gets it again. To "
                    'leave text as it is, set data.chat = "messages".'
                )
        elif isinstance(system := row.get("system"), str) and system.strip() not in prompt.text:
            yield (
                "the model does not read the column 'system'. Set data.system = \"{system}\", or "
                'data.ignore_columns = ["system"].'
            )

    def _check_words(self, prompt: Prompt) -> None:
        """A chat template may drop a message in silence, such as a system prompt."""
        for message in as_turns(prompt.with_system):
            role, text = message["role"], text_of(message).strip()
            if text in prompt.text:
                continue
            # A template may trim, escape or join the words, and act on a switch such as /think.
            words = re.findall(r"(?<![/\w])\w+", text) or text.split()
            read = prompt.text.casefold()
            lost = [word for word in words if word.casefold() not in read]
            if lost and role != "assistant" and len(lost) > len(words) / 2:
                raise InputError(
                    f"{prompt.place}: the chat template leaves out the {role} message "
                    f"{brief(text, 60)}, so the model would never read it. Put its text in a user "
                    "message, or set data.chat_template to one that keeps it."
                )
            if lost and not self._has_warned:
                self._has_warned = True
                self._warn(
                    f"{prompt.place}: the chat template leaves out some of the {role} message "
                    f"{brief(text, 60)}, such as {brief(lost[0], 30)}. If the model should read "
                    "it, put it in a user message."
                )
