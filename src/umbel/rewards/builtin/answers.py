"""Find the answer that a text marks as final."""

import re

_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{|<answer>|(?<!#)####(?!#)")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_HEADING = re.compile(r"\s*(Step\s+\d+|\d+\.\s+[A-Za-z])")


def after_reasoning(text: str) -> str:
    """What follows the reasoning, if there is any. A guess made on the way is no answer."""
    return re.split(r"</(?:think|reasoning)>", text)[-1]


def marked_answer(text: str) -> str | None:
    r"""The last answer marked by `\boxed{}`, `<answer>` or `####`, or `None` if there is none.

    It is empty if the marker is never closed, or if answer tags offer a choice.
    """
    text = after_reasoning(text)
    if len({answer.strip() for answer in _TAGGED.findall(text)}) > 1:
        return ""
    for opening in reversed(list(_OPENING.finditer(text))):
        rest = text[opening.end() :]
        if opening[0] == "####":
            if _HEADING.match(rest):  # Markdown
                continue
            return re.split(r"\n|</answer>", rest.strip(), maxsplit=1)[0]
        if opening[0] == "<answer>":
            return rest.partition("</answer>")[0].strip()
        return braced(rest) or ""
    return None


def braced(text: str) -> str | None:
    """`text` up to the brace that closes one opened just before it."""
    depth = 1
    for match in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return text[: match.start()].strip()
    return None


def without_echo(text: str, question: str) -> str:
    """`text` less any copy of the question, whose numbers are not the model's answer."""
    return text.replace(question.strip(), " ") if len(question.strip()) >= 20 else text


def unfenced(text: str) -> str:
    """The inside of a Markdown code block, if that is all there is."""
    match = re.fullmatch(r"```\w*\s(.*)```", text.strip(), re.DOTALL)
    return (match[1] if match else text).strip()
