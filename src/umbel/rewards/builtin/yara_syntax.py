"""Find a YARA rule in a text, and the strings in a rule."""

import re
from typing import NamedTuple

_TEXT = r'"(?:[^"\\\n]|\\.)*"'
_REGEX = r"/(?:[^/\\\n]|\\.)+/[is]*"
_COMMENT = r"//[^\n]*|/\*[\s\S]*?\*/"
# A brace inside any of the first three closes nothing.
_LEXEME = re.compile(f"{_COMMENT}|{_TEXT}|{_REGEX}|[{{}}]")
_HEADER = re.compile(
    rf"(?:import\s+{_TEXT}\s*)*\b(?:(?:private|global)\s+)*"
    rf"rule\s+\w+\s*(?::[\w\s]*)?(?:(?:{_COMMENT})\s*)?\{{"
)
_DEFINITION = re.compile(
    rf"{_COMMENT}|{_TEXT}|"
    rf"\$\w*\s*=\s*(?P<body>{_TEXT}|{_REGEX}|\{{[^}}]*\}})(?P<modifiers>[ \t\w]*)"
)


class Pattern(NamedTuple):
    body: str  # with its quotes, slashes or braces
    modifiers: list[str]


def first_rule(text: str) -> str | None:
    """The first whole rule, with the imports just before it."""
    if header := _HEADER.search(text):
        depth = 1
        for lexeme in _LEXEME.finditer(text, header.end()):
            depth += {"{": 1, "}": -1}.get(lexeme[0], 0)
            if not depth:
                return text[header.start() : lexeme.end()]
    return None


def sections(rule: str) -> set[str]:
    """Which of `meta`, `strings` and `condition` the rule has, outside comments and strings."""
    return set(re.findall(r"\b(meta|strings|condition)\s*:", _LEXEME.sub(" ", rule)))


def patterns(rule: str) -> list[Pattern]:
    found = _DEFINITION.finditer(rule)
    return [Pattern(match["body"], match["modifiers"].split()) for match in found if match["body"]]
