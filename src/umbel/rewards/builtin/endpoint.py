"""Ask an OpenAI-compatible chat endpoint, with a deadline and retries."""

import json
import os
import random
import time
from typing import Any
from urllib.parse import urlsplit

from umbel.errors import InputError, brief

_PASSING = {408, 409, 425, 429}  # and every 5xx
_LONGEST_WAIT_SECONDS = 60
_LONGEST_REPLY_BYTES = 2**22


class EndpointError(Exception):
    """One request failed for good. The message holds no key."""


class _TryAgain(EndpointError):
    wait_seconds: float | None = None


class Endpoint:
    def __init__(
        self, url: str, key_name: str | None, timeout_seconds: float, retries: int
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError("judge, option url: write it as in http://localhost:8000/v1.")
        if parts.username or "key=" in parts.query.lower():
            raise InputError(
                "judge, option url: it holds a credential, which would be saved with the run. "
                "Put the key in OPENAI_API_KEY instead."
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
        self._takes_schema = True

    def complete(self, request: dict[str, Any], schema: dict[str, Any]) -> str:
        """The reply's text, held to `schema` if the server can do that."""
        for attempt in range(self._retries):
            try:
                return self._attempt(request, schema)
            except _TryAgain as error:
                backoff = 0.5 * 2**attempt * random.SystemRandom().uniform(0.75, 1.25)
                asked = error.wait_seconds
                time.sleep(min(backoff if asked is None else asked, _LONGEST_WAIT_SECONDS))
        return self._attempt(request, schema)

    def _attempt(self, request: dict[str, Any], schema: dict[str, Any]) -> str:
        if self._takes_schema:
            shape = {"name": "verdict", "schema": schema, "strict": True}
            response_format = {"type": "json_schema", "json_schema": shape}
            status, body = self._post(request | {"response_format": response_format})
            if status not in (400, 422):
                return self._content(status, body)
        status, body = self._post(request)
        if status == 200:
            self._takes_schema = False
        return self._content(status, body)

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
        if response.status_code in _PASSING or response.status_code >= 500:
            again = _TryAgain(f"{self._url} answered {response.status_code}: {brief(body, 200)}.")
            if (asked := response.headers.get("Retry-After", "")).isdecimal():
                again.wait_seconds = float(asked)
            raise again
        return response.status_code, body

    def _content(self, status: int, body: str) -> str:
        if status != 200:
            fix = f"the key in {self._key_name}" if status in (401, 403) else "its url and model"
            raise EndpointError(f"{self._url} answered {status}: {brief(body, 200)}. Check {fix}.")
        try:
            return str(json.loads(body)["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError):
            raise _TryAgain(f"{self._url} sent no chat completion: {brief(body, 200)}.") from None
