"""Whether two answers mean the same in mathematics. This runs in the `math` reward's worker."""

import logging
import re
from functools import lru_cache
from typing import Any

from umbel.importing import import_extra
from umbel.rewards.builtin.answers import Answer, find_answer, has_words, undecorated, unstyled
from umbel.rewards.builtin.quantities import SCALES, ends_in_guesses, number_in

_DELIMITED = re.compile(r"(?<!\\)\$[^$]+\$|\\[(\[]")
_SCALED = re.compile(rf"(?<=\d)(?:\s|\\[ ,]|\\text\{{)+({'|'.join(SCALES)})\b(?:\s*\}})?")
_UNIT = re.compile(r"(?<=[\d})$])(?: (?!pi\b|percent|squared|cubed|or\b)(?=\w*[aeiou])[a-z]{3,})+$")
_LOOSE_FORMULA = re.compile(
    r"(?<!\S)(?=\S*(?:\\[a-z]|[√π]|\d[xyz]\b))(\S{1,200}?)(?=[.,]?(?:\s|$))"
)
_OPTION = re.compile(r"\(([A-Za-z])\)(?:\s.*)?|([A-Z])[.):](?:\s.*)?", re.DOTALL)
_ANOTHER_OPTION = re.compile(r"\([A-Z]\)|\b[A-Z][.):]|\b(?:or|and) [A-Z]\b")


class Checker:
    def __init__(self) -> None:
        self._library = import_extra("math_verify", "the math reward", "math-verify")
        logging.disable()  # it warns that its own time limits, which signals enforce, are off
        self._parse = lru_cache(1024)(self._parse_anew)
        self(r"\frac{1}{2}", "It is 0.5")  # the parser warms up before the clock runs

    def __call__(self, gold_text: str, text: str) -> bool | None:
        """`None` if the gold answer means nothing to the parser and cannot be matched as text."""
        gold = find_answer(gold_text, in_words=not re.search(r"\d", gold_text))
        word = _as_words(gold.text)
        answer = find_answer(text, in_words=bool(word))
        if word:
            if word.casefold() == (_as_words(answer.text) or "").casefold():
                return True
            if _is_language(word, gold.text):  # as a product of letters, "no" would equal "on"
                return False
        expected = self._meaning(gold)
        if not expected and not re.search(r"\w", re.sub(r"\\[a-zA-Z]+", "", gold.text)):
            return None
        if _squeezed(answer.text) == _squeezed(gold.text):
            return True
        gold_number = number_in(gold)
        if ends_in_guesses(answer.text) and (gold_number is not None or not _is_list(answer)):
            return False
        if len(answer.parts) > 1:  # perhaps one value in several forms
            alone = (Answer((part,), "marked", answer.boxed) for part in answer.parts)
            if all(self._equal(expected, each) for each in alone):
                return True
        found = None if "%" in gold.text + answer.text else number_in(answer)
        if gold_number is not None and found is not None and not _has_letters(gold.text):
            reads_as_number = has_words(answer.text) or not _has_letters(answer.text)
            if found == gold_number and reads_as_number and answer.found != "prose":
                return True
            # The library rounds to six decimals, at which all small numbers are equal.
            if abs(gold_number) < 0.01 and abs(found - gold_number) > abs(gold_number) / 1000:
                return False
        return self._equal(expected, answer)

    def _equal(self, expected: list[Any], answer: Answer) -> bool:
        return bool(self._library.verify(expected, self._meaning(answer), timeout_seconds=None))

    def _meaning(self, answer: Answer) -> list[Any]:
        if answer.found == "prose":
            return self._parse(_with_delimiters(_scaled(answer.text)), False)
        parts = (_UNIT.sub("", undecorated(part, answer.boxed)) for part in answer.parts)
        text = _scaled(", ".join(undecorated(part, answer.boxed) for part in parts))
        if _DELIMITED.search(text):
            return self._parse(text, False)
        if re.fullmatch(r"-?\d+(?: \d{3})*(?:,\d{1,2})?", text) and answer.found != "marked":
            return self._parse(text, False)  # a decimal comma, or spaces between thousands
        return self._parse(f"\\boxed{{{_as_latex(text)}}}", True)

    def _parse_anew(self, text: str, is_formula: bool) -> list[Any]:
        """Of a formula that does not parse, no piece is taken for the whole."""
        options = {"fallback_mode": "no_fallback", "parsing_timeout": None}
        if not is_formula:
            return self._library.parse(text, **options)
        latex = self._library.LatexExtractionConfig(boxed_match_priority=0)
        return self._library.parse(text, [latex], extraction_mode="first_match", **options)


def _as_words(text: str) -> str | None:
    """The answer's words, or its letter as one of several options, if that is all it is."""
    text = " ".join(undecorated(unstyled(undecorated(text))).replace("\\ ", " ").split())
    text = text.replace("**", "")
    if (option := _OPTION.fullmatch(text)) and not _ANOTHER_OPTION.search(text, 3):
        return option[1] or option[2]
    return text if re.fullmatch(r"(?:[^\W\d_πα-ω]|[ ,'])+", text) else None


def _is_language(letters: str, written: str) -> bool:
    """Whether these letters spell something, and are not variables such as `xy` or `abc`."""
    if len(letters) == 1:
        return False
    runs = re.findall(r"\w{2,}", letters)
    spelled = [run for run in runs if re.search("[aeiouA-Z]|[^a-z]", run) and run not in "abcde"]
    return bool(spelled) or (bool(runs) and unstyled(written) != written)


def _has_letters(text: str) -> bool:
    return bool(re.search(r"[^\W\d_]", re.sub(r"\\[a-zA-Z]+|(?<=\d)[eE](?=-?\d)", "", text)))


def _is_list(answer: Answer) -> bool:
    return answer.found != "prose" or bool(_DELIMITED.search(answer.text))


def _scaled(text: str) -> str:
    """The library would drop "million" as a unit."""
    return _SCALED.sub(lambda scale: f"*{10 ** SCALES[scale[1]]}", text)


def _as_latex(text: str) -> str:
    text = re.sub(r"√\s*(\d+|\w)", r"\\sqrt{\1}", text).replace("π", r"\pi ")
    text = re.sub(r"(?:√|(?<![\\a-z])sqrt)\(([^()]*)\)", r"\\sqrt{\1}", text)
    return text.replace("\N{MINUS SIGN}", "-").replace("²", "^2").replace("³", "^3")


def _with_delimiters(text: str) -> str:
    r"""Outside delimiters the library would read `4\sqrt{2}` as 4."""
    if _DELIMITED.search(text):
        return text
    return _LOOSE_FORMULA.sub(lambda formula: f"${_as_latex(undecorated(formula[1]))}$", text)


def _squeezed(text: str) -> str:
    return re.sub(r"\s|\\left|\\right|\\!|(?<!\\)\$", "", text)
