"""Find where a text offers several answers and commits to none."""

import re

_BULLET = re.compile(r"\s*(?:[-+*•]|\(?(?:\d{1,2}|[A-Za-z])[.)])\s+(?=\S)")
_NUMBER = re.compile(r"(-?\d+(?:[.,/]\d+)*)")
_LETTER = re.compile(r"\b([A-E])\b(?! \w)")
_DECORATION = r"(?:[\s$*,]|\\[()\[\]])*"
_OR = rf"{_DECORATION}\bor\b(?: maybe| perhaps| possibly)?{_DECORATION}"
_CHOICE_AFTER = re.compile(rf"{_OR}(-?\d+)(?:[$*]|\\\))*(?:[.?]?[ \t]*(?:\n|\Z)|[.?] )")
_CHOICE_BEFORE = re.compile(rf"(?:\A|\n|\bis |: )[$*]*(-?\d+){_OR}\Z")
_DENIED = re.compile(r"(?:\bnot|n't) (?:[ $*]|\\\()*\Z")
_CONTEXT = 80


def repeated_guesses(text: str, in_words: bool) -> list[tuple[str, str]]:
    """The last lines or sentences, each with its value, if they differ in nothing but that."""
    items = []
    for line in text.split("\n"):
        bullet = _BULLET.match(line)
        sentences = re.split(r"(?<=[.?!]) ", line[bullet.end() if bullet else 0 :])
        items += [(bool(bullet), each.strip()) for each in sentences if each.strip()]
    guesses: list[tuple[str, str]] = []
    frames = set()
    for has_bullet, item in reversed(items):
        pieces = (_LETTER if in_words else _NUMBER).split(item)
        if len(pieces) != 3:
            break
        frames.add((has_bullet, pieces[0].strip("*$ "), pieces[2].strip("*$ .,;?!")))
        if len(frames) > 1:
            break
        guesses.append((item.rstrip(",;?"), pieces[1]))
    return guesses[::-1] if len({value for _, value in guesses}) > 1 else []


def choices_beside(text: str, start: int, end: int) -> list[str]:
    """The whole numbers that `or` sets beside `text[start:end]`. One with a unit may restate it."""
    before = _CHOICE_BEFORE.search(text, max(0, start - _CONTEXT), start)
    after = _CHOICE_AFTER.match(text, end, end + _CONTEXT)
    return [choice[1] for choice in (before, after) if choice]


def is_denied(text: str, start: int) -> bool:
    """Whether what begins at `start` follows a `not`."""
    return _DENIED.search(text, max(0, start - _CONTEXT), start) is not None
