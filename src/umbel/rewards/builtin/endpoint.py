"""Ask an OpenAI-compatible chat endpoint, with a deadline and retries."""

import json
import os
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlsplit

from umbel.errors import InputError, brief

_PASSING = {408, 409, 425, 429}  # and every 5xx
_LONGEST_WAIT_SECONDS = 60
_LONGEST_REPLY_BYTES = 2**22


class EndpointError(Exception):
    """One request failed for good. The message holds no key."""


class _TryAgain(EndpointError):
    wait_seconds: float | None = None  # as the server asked
    is_rate_limit = False


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut: bool  # at the limit on its tokens


class Endpoint:
    def __init__(
        self, url: str, key_name: str | None, timeout_seconds: float, retries: int
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError("judge, option url: write it as in http://localhost:8000/v1.")
        if parts.username or "key=" in parts.query.lower():
            # `key_name` is not shown, as it may be the key itself.
            variable = "the variable that api_key_env names" if key_name else "OPENAI_API_KEY"
            raise InputError(
                "judge, option url: it holds a credential, which would be saved with the run. "
                f"Put the key in {variable} instead."
            )
        if key_name and not os.environ.get(key_name):
            raise InputError(
                "judge, option api_key_env: no environment variable of that name is set. "
                "Give the name of the variable that holds the key, not the key."
            )
        path = (parts.path.rstrip("/") or "/v1").removesuffix("/chat/completions")
        self._url = parts._replace(path=f"{path}/chat/completions").geturl()
        self._key_name = key_name or "OPENAI_API_KEY"
        self._timeout_seconds, self._retries = timeout_seconds, retries
        self.refused: frozenset[str] = frozenset()  # the parameters that it does not take

    def complete(self, request: dict[str, Any], schema: dict[str, Any]) -> Reply:
        """The reply, held to `schema` if the server can do that."""
        shape = {"name": "verdict", "schema": schema, "strict": True}
        request = {"response_format": {"type": "json_schema", "json_schema": shape}} | request
        for attempt in range(self._retries):
            try:
                return self._attempt(request)
            except _TryAgain as error:
                # Limits count by the minute, so four waits for one must outlast a minute.
                backoff = 4.0**attempt if error.is_rate_limit else 0.5 * 2**attempt
                backoff *= random.SystemRandom().uniform(0.75, 1.25)
                asked = error.wait_seconds
                time.sleep(min(backoff if asked is None else asked, _LONGEST_WAIT_SECONDS))
        return self._attempt(request)

    def _attempt(self, request: dict[str, Any]) -> Reply:
        """A parameter that the server refuses is left out, and stays out if that helps."""
        refused = self.refused
        while True:
            sent = {name: value for name, value in request.items() if name not in refused}
            if "max_tokens" in refused:
                sent["max_completion_tokens"] = request["max_tokens"]
            status, body = self._post(sent)
            suspects = [name for name in _suspects(body) if name in sent]
            if status not in (400, 422) or not suspects:
                break
            refused |= {suspects[0]}
        if status == 200:
            self.refused |= refused
        return self._reply(status, body)

    def _post(self, request: dict[str, Any]) -> tuple[int, str]:
        import requests
        import urllib3

        key = os.environ.get(self._key_name, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        deadline, data = time.monotonic() + self._timeout_seconds, b""
        try:
            with requests.post(
                self._url,
                json=request,
                headers=headers,
                timeout=self._timeout_seconds,
                stream=True,
                allow_redirects=False,
            ) as response:
                # Piece by piece: the socket's own limit never stops a reply that trickles.
                while piece := response.raw.read1(65536, decode_content=True):
                    data += piece
                    if time.monotonic() > deadline or len(data) > _LONGEST_REPLY_BYTES:
                        raise requests.Timeout
        except (requests.Timeout, urllib3.exceptions.TimeoutError):
            raise _TryAgain(f"{self._url} did not answer in {self._timeout_seconds:g} s.") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise _TryAgain(
                f"{self._url} cannot be reached ({type(error).__name__}). Is the server running?"
            ) from None
        body = data.decode(errors="replace")
        body = body.replace(key, "[key]") if len(key) >= 8 else body  # some errors quote it
        if response.status_code == 429 and "insufficient_quota" in body:  # waiting cannot help
            raise EndpointError(f"{self._url} answered 429: {brief(body, 200)}. Add credit.")
        if response.status_code in _PASSING or response.status_code >= 500:
            again = _TryAgain(f"{self._url} answered {response.status_code}: {brief(body, 200)}.")
            again.wait_seconds = _asked_wait_seconds(response.headers)
            again.is_rate_limit = response.status_code == 429
            raise again
        return response.status_code, body

    def _reply(self, status: int, body: str) -> Reply:
        if status != 200:
            fix = "Check its url, model and options.extra_body"
            if status in (401, 403):
                fix = f"Check the key in {self._key_name}"
            elif re.search(r"max_(completion_)?tokens", body):
                fix = "Change the reward's options.max_tokens"
            raise EndpointError(f"{self._url} answered {status}: {brief(body, 200)}. {fix}.")
        try:
            choice = json.loads(body)["choices"][0]
            content = choice["message"].get("content") or choice["message"].get("refusal") or ""
            if isinstance(content, list):
                content = "".join(part.get("text") or "" for part in content)
            return Reply(str(content), choice.get("finish_reason") == "length")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _TryAgain(f"{self._url} sent no chat completion: {brief(body, 200)}.") from None


def _suspects(refusal: str) -> list[str]:
    """The parameters that a refusal may be about. One of a schema seldom names it."""
    named = {"max_tokens": "max_completion_tokens", "temperature": "temperature"}
    if "limit was reached" in refusal:
        return []
    return [*(name for name, sign in named.items() if sign in refusal), "response_format"]


def _asked_wait_seconds(headers: Mapping[str, str]) -> float | None:
    for name, unit_seconds in (("retry-after-ms", 0.001), ("Retry-After", 1)):
        if re.fullmatch(r"\d+(\.\d*)?", value := headers.get(name, "").strip()):
            return float(value) * unit_seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("Retry-After", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None
