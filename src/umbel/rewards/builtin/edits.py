"""The `edit_f1` reward, for grammar correction."""

import re
from difflib import SequenceMatcher

from umbel.rewards.builtin.base import Builtin, Case, UnusableGold, checked_options, each

Edit = tuple[int, int, tuple[str, ...]]  # these source tokens become those

# Splits "don't" and "society." as tokenised corpora do, so spacing is never an edit.
_TOKEN = re.compile(r"\w+(?=n't\b)|n't\b|\w+|[^\w\s]")
_QUOTES = re.compile("``|''|[\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}]")


@checked_options
def edit_f1(column: str = "answer", source: str = "source") -> Builtin:
    """F1 of the completion's edits to the source against those of the nearest reference."""

    def score(case: Case) -> float:
        value, original = case.gold(column), case.gold(source)
        references = [
            reference
            for reference in (value if isinstance(value, list) else [value])
            if isinstance(reference, str) and reference.strip()
        ]
        if not references or not isinstance(original, str):
            raise UnusableGold(original if references else value)
        made = edits(original, case.final)
        return max(_f1(made, edits(original, reference)) for reference in references)

    return each("edit_f1", score, [column, source])


def edits(source: str, corrected: str) -> set[Edit]:
    before, after = _tokens(source), _tokens(corrected)
    found: set[Edit] = set()
    for kind, start, end, first, last in SequenceMatcher(None, before, after, False).get_opcodes():
        if kind == "replace" and end - start == last - first:  # word for word: each counts alone
            found |= {(start + n, start + n + 1, (after[first + n],)) for n in range(end - start)}
        elif kind != "equal":
            found.add((start, end, tuple(after[first:last])))
    return found


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(_QUOTES.sub('"', text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")))


def _f1(made: set[Edit], wanted: set[Edit]) -> float:
    return 2 * len(made & wanted) / (len(made) + len(wanted)) if made or wanted else 1.0
