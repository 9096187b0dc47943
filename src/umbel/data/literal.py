"""Tokenise a chat so that what tools and environments wrote never becomes a control token.

Such text is wrapped in two marks, which pass through a chat template as any word does.
"""

import re
import secrets
from functools import cached_property
from itertools import pairwise
from typing import Any

from umbel.data.image_processor import ImageProcessor
from umbel.images import split_at_images

# No output can hold them, as it cannot know them. They never reach the model.
_OPEN, _CLOSE = (f"UMBEL{secrets.token_hex(8)}{side}" for side in "AZ")
_MARKED = re.compile(f"{_OPEN}(.*?)(?:{_CLOSE}|\\Z)", re.DOTALL)


def literal(text: str) -> str:
    """`text` in the marks. Space at its ends stays outside, where a template may trim it."""
    return "".join(_literal(p) if isinstance(p, str) else p.mark for p in split_at_images(text))


def _literal(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()  # a tokenizer refuses half a character
    if not (core := text.strip()):
        return text
    # Some templates look for their own tags in a message, and act on them or refuse it.
    hidden = re.sub(r"(?<=[<\[])(?=\S)", _CLOSE + _OPEN, core)
    return text.replace(core, f"{_OPEN}{hidden}{_CLOSE}", 1)


def unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


class LiteralTokenizer:
    def __init__(self, tokenizer: Any, images: ImageProcessor | None = None) -> None:
        self._tokenizer, self._images = tokenizer, images

    @cached_property
    def special(self) -> dict[int, str]:
        return {n: text for n, (text, is_special) in self._added.items() if is_special}

    @cached_property
    def controls(self) -> dict[int, str]:
        """Every added token, but for plain words, single characters and runs of space."""
        return self.special | {
            n: text
            for n, (text, _) in self._added.items()
            if len(text) > 1 and text.strip(" \t\r\n▁") and not text.strip().isalnum()
        }

    def encode(self, text: str, after: str = "") -> list[int]:
        """The ids of `text` where it follows `after`. They are the tokenizer's usual ones, unless
        marked text spells a control token."""
        if self._images and not all(isinstance(each, str) for each in split_at_images(text)):
            return self._images.encode(text, lambda expanded: self.encode(expanded, after))
        ids = self._following(unmarked(text), after)
        if _OPEN not in text:
            return ids
        # Every other piece was marked.
        pieces = [unmarked(piece) for piece in _MARKED.split(text.replace(_CLOSE + _OPEN, ""))]
        parts = [self._following(p, "\n" if n else after) for n, p in enumerate(pieces)]
        if self._controls_in(ids) == [n for part in parts[::2] for n in self._controls_in(part)]:
            return ids
        parts[1::2] = map(self._spelled, pieces[1::2])
        return [token for part in parts for token in part]

    def decode(self, ids: Any) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _spelled(self, text: str) -> list[int]:
        """Cut after the first character of each control token, so that none is seen whole."""
        ids = self._following(text, "\n")
        if not (found := {self.controls[token] for token in self._controls_in(ids)}):
            return ids
        if len(text) == 1:
            return self._following(f"\\u{ord(text):04x}", "\n")
        cuts = {match.start() + 1 for each in found for match in re.finditer(re.escape(each), text)}
        # A normaliser can make a token of other characters than its own.
        bounds = [0, *(sorted(cuts - {len(text)}) or [len(text) // 2]), len(text)]
        return [token for a, b in pairwise(bounds) for token in self._spelled(text[a:b])]

    def _following(self, text: str, after: str) -> list[int]:
        """Many tokenizers put a space before a text's start, which this is not."""
        if after:
            head, ids = self._plain(after), self._plain(after + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self._plain(text)

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _controls_in(self, ids: list[int]) -> list[int]:
        return [token for token in ids if token in self.controls]

    @cached_property
    def _added(self) -> dict[int, tuple[str, bool]]:
        tokenizer = self._tokenizer
        try:
            added = {n: (t.content, t.special) for n, t in tokenizer.added_tokens_decoder.items()}
        except NotImplementedError:  # Mistral's own tokenizers
            added = {}
        named = zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False)
        added |= {n: (text, True) for n, text in named}
        if tokenizer.unk_token not in (tokenizer.eos_token, tokenizer.bos_token):
            added.pop(tokenizer.unk_token_id, None)  # it stands for text
        return added
