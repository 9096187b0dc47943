"""A completion as a chat message, parsed by the tokenizer's response template if it has one."""

from contextlib import suppress
from typing import Any

from umbel.groups import Completion, Prompt


def parsed_message(tokenizer: Any, prompt: Prompt, completion: Completion) -> dict[str, Any] | None:
    """What TRL gives a reward: `content` apart from `reasoning_content` and `tool_calls`."""
    if getattr(tokenizer, "response_template", None) is not None:
        context = {"prefix": list(prompt.ids)}
    elif getattr(tokenizer, "response_schema", None) is not None:  # before transformers 5.13
        context = {}
    else:
        return None
    with suppress(ValueError, TypeError):  # the model wrote something malformed
        message = tokenizer.parse_response(list(completion.ids), **context)
        if message is not None and all(map(_is_whole, message.get("tool_calls") or [])):
            content = message.get("content") or ""
            if isinstance(content, str):
                content = content.removesuffix(tokenizer.eos_token or "")
            return message | {"content": content}
    content = tokenizer.decode(list(completion.ids), skip_special_tokens=True)
    return {"role": "assistant", "content": content}


def _is_whole(call: Any) -> bool:
    """Whether a tool call has a name. One without arguments is given empty ones."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return False
    if function.get("arguments") is None:
        function["arguments"] = {}
    return True
