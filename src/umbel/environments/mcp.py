"""The tools of an MCP server, through the official client."""

import asyncio
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from importlib.metadata import version
from typing import Any

from umbel.config.mcp import McpConfig
from umbel.environments.tools import Tool, ToolError, ToolUnavailable
from umbel.errors import InputError, first_line, suggestion
from umbel.rewards.calling import EventLoop
from umbel.system.importing import require_extra

_LOG_BYTES = 2000


class McpServer:
    """One connection serves all episodes. If it is lost, the next call makes a new one."""

    def __init__(
        self, config: McpConfig, key: str, reads_images: Callable[[], bool] = lambda: False
    ) -> None:
        self._reads_images = reads_images
        require_extra("mcp", key, packages="'umbel[mcp]'")
        if (found := version("mcp")).startswith("1."):  # other packages still ask for it
            raise InputError(f"{key}: mcp {found} is too old. Run: pip install 'umbel[mcp]'")
        self._config, self._key = config, key
        self._env = _expanded(config.env, f"{key}.env")
        self._headers = _expanded(config.headers, f"{key}.headers")
        self._loop = EventLoop()
        self._current: _Connection | None = None
        self._connections: set[_Connection] = set()
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        try:
            self.tools = self._chosen(self._loop.run(self._listed()))
        except BaseException as error:
            self.close()
            if isinstance(error, ToolUnavailable):
                raise InputError(str(error)) from None
            raise

    def close(self) -> None:
        async def end() -> None:
            await asyncio.gather(*(each.close() for each in self._connections))

        try:
            self._loop.run(end())
        finally:
            self._loop.close()
            self._log.close()

    def _chosen(self, listed: list[Any]) -> list[Tool]:
        by_name, wanted = {each.name: each for each in listed}, self._config.tools
        if not by_name:
            raise InputError(f"{self._key}: the server has no tools. Name another, or remove it.")
        for name in (name for name in wanted or () if name not in by_name):
            raise InputError(
                f"{self._key}.tools: the server has no tool {name!r}. Choose from {list(by_name)}."
                + suggestion(name, by_name)
            )
        return [
            Tool(_schema(by_name[name]), partial(self._call, name)) for name in wanted or by_name
        ]

    async def _listed(self) -> list[Any]:
        client, tools, cursor = await self._connection().client(), [], None
        try:
            async with asyncio.timeout(self._config.wait_seconds):
                while client.server_capabilities.tools:
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            raise self._unavailable("did not list its tools", error) from None
        return tools

    async def _call(self, name: str, /, **arguments: Any) -> Any:
        """The client lives on a loop of its own, so that any other may call it."""
        return await asyncio.wrap_future(self._loop.submit(self._request(name, arguments)))

    async def _request(self, name: str, arguments: dict[str, Any]) -> Any:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        connection = self._connection()
        client = await connection.client()
        try:
            result = await client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            connection.end()
            raise self._unavailable("was lost during a call", error) from None
        except MCPError as error:
            raise ToolError(str(error)) from None
        has_image = any(block.type == "image" for block in result.content)
        if has_image and self._reads_images() and not result.is_error:
            return [*map(_block, result.content)]
        text = "\n".join(map(_text, result.content))
        if not result.content and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        return text

    def _connection(self) -> "_Connection":
        if self._current is None or self._current.has_ended:
            self._connections = {each for each in self._connections if not each.task.done()}
            self._connections.add(current := _Connection(self))
            self._current = current
        return self._current

    async def connect(self, stack: AsyncExitStack) -> Any:
        """A client, which `stack` closes."""
        try:
            async with asyncio.timeout(self._config.wait_seconds):
                from mcp import Client

                return await stack.enter_async_context(Client(await self._transport(stack)))
        except Exception as error:
            raise self._unavailable("did not answer", error) from None

    async def _transport(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        if url := self._config.url:
            # `environment.timeout_seconds` limits a call, and every episode may have one open.
            limits, timeout = httpx2.Limits(max_connections=None), httpx2.Timeout(None, connect=30)
            http = httpx2.AsyncClient(headers=self._headers, limits=limits, timeout=timeout)
            await stack.enter_async_context(http)
            return streamable_http_client(url, http_client=http, keep_open_on_network_error=True)
        if not (command := self._config.command):
            return self._config.server
        program, *args = [sys.executable] * command[0].endswith(".py") + command
        parameters = StdioServerParameters(command=program, args=args, env=self._env)
        return stdio_client(parameters, self._log)

    def _unavailable(self, what: str, error: BaseException) -> ToolUnavailable:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause, fix = first_line(error.__cause__ or error), "Check the command."
        if isinstance(error, TimeoutError):
            cause, fix = f"{self._config.wait_seconds:g} s passed", "Raise wait_seconds."
        elif self._config.url:
            fix = "Start it, or check the URL (most end in /mcp) and the headers."
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        log = self._log.read().strip()
        return ToolUnavailable(
            f"{self._key}: the server {what} ({cause}). {fix}" + f" It wrote:\n{log}" * bool(log)
        )


class _Connection:
    """The client must be entered and left by one task."""

    def __init__(self, server: McpServer) -> None:
        self._ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._ended = asyncio.Event()
        self.task = asyncio.create_task(self._hold(server))

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set() or self.task.done()

    async def client(self) -> Any:
        return await asyncio.shield(self._ready)

    def end(self) -> None:
        self._ended.set()

    async def close(self) -> None:
        self.end()
        if not self._ready.done():
            self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)

    async def _hold(self, server: McpServer) -> None:
        async with AsyncExitStack() as stack:
            try:
                self._ready.set_result(await server.connect(stack))
            except ToolUnavailable as error:
                self._ready.set_exception(error)
                self.end()
            await self._ended.wait()


def _schema(tool: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _block(block: Any) -> dict[str, str]:
    if block.type == "image":
        return {"type": "image", "image": f"data:image/*;base64,{block.data}"}
    return {"type": "text", "text": _text(block)}


def _text(block: Any) -> str:
    if block.type == "resource_link":
        return str(block.uri)
    if (text := getattr(getattr(block, "resource", block), "text", None)) is None:
        raise ToolError(f"The result holds {block.type} data, and only text can be read.")
    return text


def _expanded(values: Mapping[str, str], key: str) -> dict[str, str]:
    """Only here, so that no secret is stored with the run's config."""

    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"{key}: there is no environment variable {match[1]}. Set it.")
        return os.environ[match[1]]

    return {name: re.sub(r"\$\{(\w+)\}", variable, value) for name, value in values.items()}
