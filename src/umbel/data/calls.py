"""Tool calls, and reading one that is written in JSON or in Python."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from umbel.errors import InputError, brief, first_line

Schemas = Sequence[Mapping[str, Any]]  # each {"type": "function", "function": {...}}
UNREADABLE = ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError
NAME = r"[A-Za-z_][\w.-]*"
_ARGUMENTS = "arguments", "parameters", "args"
_CONSTANTS = {"true": True, "false": False, "null": None}
_FILE = "<tool call>"
warnings.filterwarnings("ignore", module=_FILE)  # of a model's odd escapes, such as "\d"


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # what the model should read, if the call is malformed

    @property
    def entry(self) -> dict[str, Any]:
        """As it stands in a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class Reply:
    """One of the model's turns."""

    message: dict[str, Any]  # its `tool_calls` are the well-formed ones
    text: str  # all of it, but for the end token
    calls: tuple[Call, ...] = ()


# Chat templates are tried on these.
SAMPLE_CALL = Call("sample_tool", {"count": 7, "text": "two words"})
_SAMPLE_PARAMETERS = {
    "count": {"type": "integer", "description": "A number."},
    "text": {"type": "string", "description": "A text."},
}
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": SAMPLE_CALL.name,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": _SAMPLE_PARAMETERS, "required": ["text"]},
    },
}


def malformed(cause: str | BaseException, name: str = "") -> Call:
    if isinstance(cause, BaseException):
        cause = getattr(cause.__cause__ or cause, "msg", None) or first_line(cause)
    return Call(name, {}, f"The tool call is malformed: {cause.rstrip('.')}.")


def calls_in(value: Any) -> list[Call]:
    """From parsed JSON: a name with arguments, an entry of `tool_calls`, or a list of them."""
    if isinstance(value, list) and value:
        return [call for each in value for call in calls_in(each)]
    if isinstance(value, Mapping) and isinstance(value.get("function"), Mapping):
        value = value["function"]
    if not isinstance(value, Mapping) or not isinstance(name := value.get("name"), str):
        return [malformed("it has no name")]
    arguments: Any = next((value[key] for key in _ARGUMENTS if value.get(key) is not None), {})
    if isinstance(arguments, str):
        with suppress(*UNREADABLE):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        return [malformed("its arguments are not an object", name)]
    return [Call(name, dict(arguments))]


def with_read_calls(turn: dict[str, Any], place: str) -> dict[str, Any]:
    """Data sets often hold a call's arguments as JSON in a string, which templates would quote."""
    if not (listed := turn.get("tool_calls")):
        return {key: value for key, value in turn.items() if key != "tool_calls"}
    entries = []
    for entry in listed if isinstance(listed, list) else [listed]:
        call = calls_in(entry)[0]
        if call.error:
            raise InputError(
                f"{place}: cannot read the call {brief(entry)}. Write "
                '{"function": {"name": "...", "arguments": {...}}}.'
            )
        entries.append(call.entry | ({"id": entry["id"]} if "id" in entry else {}))
    return turn | {"tool_calls": entries}


def json_calls(text: str) -> list[Call]:
    try:
        return calls_in(json.loads(text))
    except UNREADABLE as error:
        return [malformed(error)]


def python_call(text: str, schemas: Schemas) -> tuple[Call, str]:
    """The call that `text` begins with, and the rest. Nothing in it is ever run."""
    if not (opening := re.match(rf"\s*({NAME})\(", text)):
        return malformed("expected name(arguments)"), ""
    name, start = opening[1], opening.end()
    for closing in re.finditer(r"\)", text):
        with suppress(*UNREADABLE):
            node = ast.parse(f"f({text[start : closing.end()]}", _FILE, "eval").body
            if isinstance(node, ast.Call):
                return _call_of(name, node, schemas), text[closing.end() :]
    return malformed("its quotes, commas or brackets are wrong", name), ""


def python_calls(text: str, schemas: Schemas) -> list[Call]:
    """Calls with commas or space between them, and perhaps in a list."""
    text, calls = text.strip().removeprefix("[").removesuffix("]"), list[Call]()
    while not calls or (text := text.lstrip(", \n")):
        call, text = python_call(text, schemas)
        calls.append(call)
    return calls


def parameters_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    return dict((schema["function"].get("parameters") or {}).get("properties") or {})


def _call_of(name: str, node: ast.Call, schemas: Schemas) -> Call:
    known = {schema["function"]["name"]: list(parameters_of(schema)) for schema in schemas}
    order = known.get(name, [f"argument_{n + 1}" for n in range(len(node.args))])
    if len(node.args) > len(order):
        return malformed(f"too many arguments: {name} takes {len(order)}", name)
    given = [*zip(order, node.args, strict=False), *((k.arg, k.value) for k in node.keywords)]
    if len(dict(given)) < len(given) or None in dict(given):
        return malformed("give each argument once", name)
    try:
        values = {key: ast.literal_eval(_JsonWords().visit(value)) for key, value in given}
        return Call(name, json.loads(json.dumps(values, allow_nan=False)))
    except UNREADABLE:
        return malformed("arguments must be plain values, with text in quotes", name)


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id])
