"""Load a config's environments, and find the tools and the class that a row gets."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from umbel.config import Config
from umbel.config.environment import EnvironmentConfig
from umbel.data.conversations import parsed
from umbel.data.image_rows import NO_IMAGES, RowImages
from umbel.environments.classes import EnvironmentClass
from umbel.environments.functions import describe, from_cell, load_tool, schema_from
from umbel.environments.mcp import McpServer
from umbel.environments.running import DaemonExecutor, Runner
from umbel.environments.tools import Tool
from umbel.errors import InputError, brief, suggestion
from umbel.groups import Row
from umbel.rewards.calling import EventLoop
from umbel.rewards.episodes import EpisodeSupport
from umbel.rewards.loading import short_name
from umbel.system.importing import import_function

_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Setup:
    """What each episode of one row has."""

    environment: "Environment"
    tools: dict[str, Tool]
    kind: EnvironmentClass | None

    @property
    def schemas(self) -> tuple[dict[str, Any], ...]:
        return tuple(tool.schema for tool in self.tools.values())


class Environment:
    """One `environment` table."""

    def __init__(
        self, config: EnvironmentConfig, key: str, shared: "Environments", stack: ExitStack
    ) -> None:
        self.config, self.key, self.warn_once = config, key, shared.warn_once
        self.shared = shared
        self._loop, self._ignored = shared.loop, shared.ignored_columns
        tools = [
            load_tool(use, f"{key}.tools.{number}", config.timeout_seconds)
            for number, use in enumerate(config.tools)
        ]
        self.classes: dict[str | None, EnvironmentClass] = {}
        if isinstance(config.use, dict):
            for name, use in config.use.items():
                self.classes[name] = EnvironmentClass(
                    use, f"{key}.use.{name}", config, self.runner()
                )
        elif config.use:
            self.classes[None] = EnvironmentClass(config.use, f"{key}.use", config, self.runner())
        servers = [
            stack.enter_context(
                closing(McpServer(server, f"{key}.mcp.{number}", shared.reads_images))
            )
            for number, server in enumerate(config.mcp)
        ]
        tools += [tool for server in servers for tool in server.tools]
        # The tools whose work is done in another process, so that their code here says nothing.
        self.opaque = {tool.name for server in servers for tool in server.tools}
        self.opaque |= {tool.name for tool in tools if tool.limits_itself}
        self.tools = _by_name(tools, key)
        self._offered = {
            name: _by_name([*tools, *each.tools], key) for name, each in self.classes.items()
        }

    @property
    def tool_names(self) -> set[str]:
        """Without those that rows bring."""
        return {*self.tools, *(name for each in self._offered.values() for name in each)}

    def runner(self) -> Runner:
        config = self.config
        return Runner(self._loop, config.time_limit, config.threads, self.warn_once)

    def setup(self, row: Row, place: str) -> Setup | None:
        """`None` if the row has neither tools nor a class, and so takes a single turn."""
        name = self._chosen(row, place)
        kind, tools = self.classes.get(name), self._offered.get(name, self.tools)
        if kind:
            kind.check(row, place)
        if (own := self.listed_in(row)) is not None:
            tools = _with_own(tools, own, f"{place}, column {self.config.tools_column!r}")
        return Setup(self, tools, kind) if tools or kind else None

    def listed_in(self, row: Row) -> list[Any] | None:
        """The row's own tools, if it says anything of them."""
        column = self.config.tools_column
        value = None if column in self._ignored else parsed(row.get(column))
        if isinstance(value := from_cell(value), str):
            names = re.findall(r"""[^\s,;'"\[\]]+""", value)  # bare, or as pandas writes a list
            return names if value.strip() else None
        return None if value is None else [*value] if isinstance(value, list | tuple) else [value]

    def _chosen(self, row: Row, place: str) -> str | None:
        if not isinstance(self.config.use, dict):
            return None
        name, names = row.get("environment"), list(self.config.use)
        if name not in names:
            found = f"is {brief(name)}" if "environment" in row else "is missing"
            raise InputError(
                f"{place}: the column 'environment' {found}, but it chooses from {self.key}.use. "
                f"Set it to one of {names}.{suggestion(str(name), map(str, names))}"
            )
        return name


class Environments:
    """All of a config's. They hold servers and an event loop until they are closed."""

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        self._warn, self._warned = warn, set[str]()
        self.images: RowImages = NO_IMAGES  # until the model's architecture is known
        self.ignored_columns = config.data.ignore_columns
        self.loop = EventLoop(DaemonExecutor if config.environments else None)
        rollout = config.environment and config.environment.rollout
        self.rollout = import_function(rollout, "environment.rollout") if rollout else None
        with ExitStack() as stack:
            stack.callback(self.loop.close)
            self.by_key = {
                key: Environment(each, key, self, stack)
                for key, each in config.environments.items()
            }
            self.close = stack.pop_all().close

    def reads_images(self) -> bool:
        return self.images.processor is not None

    @property
    def classes(self) -> list[EnvironmentClass]:
        return [kind for each in self.by_key.values() for kind in each.classes.values()]

    @property
    def columns(self) -> set[str]:
        """Those that a `reset` names, and those that list tools or choose a class."""
        configs = [each.config for each in self.by_key.values()]
        return (
            {column for kind in self.classes for column in kind.columns} - {"prompt", "seed"}
            | {each.tools_column for each in configs}
            | {"environment" for each in configs if isinstance(each.use, dict)}
        )

    @property
    def for_scoring(self) -> EpisodeSupport:
        rewards = list(dict.fromkeys(name for kind in self.classes for name in kind.rewards))
        arguments = ["transcript"] * bool(self.by_key) + ["environment"] * bool(self.classes)
        adds_columns = getattr(self.rollout, "adds_columns", False)
        return EpisodeSupport(self.loop, rewards, arguments, adds_columns)

    def of_source(self, key: str) -> Environment | None:
        return self.by_key.get(f"{key}.environment") or self.by_key.get("environment")

    def warn_once(self, text: str, kind: str | None = None) -> None:
        if (kind := kind or text) not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(kind)
            self._warn(text)


def _by_name(tools: Iterable[Tool], place: str) -> dict[str, Tool]:
    found: dict[str, Tool] = {}
    for tool in tools:
        if found.setdefault(tool.name, tool) is not tool:
            raise InputError(f"{place}: two tools are named {tool.name!r}. Rename or remove one.")
    return found


def _with_own(offered: dict[str, Tool], listed: list[Any], place: str) -> dict[str, Tool]:
    """A row that names any of the `offered` tools chooses among them. Otherwise it adds to them."""
    own = _by_name((_own_tool(each, offered, place) for each in listed), place)
    return own if not own or own.keys() & offered.keys() else offered | own


def _own_tool(value: Any, offered: dict[str, Tool], place: str) -> Tool:
    if callable(value):
        return Tool(describe(value, place), value)
    if isinstance(value, Mapping):
        tool = Tool(schema_from(value, place), None)
        return replace(offered.get(tool.name, tool), schema=tool.schema)
    # Never imported: a data set must not choose what code runs.
    name = str(value)
    if known := offered.get(name) or offered.get(short_name(name)):
        return known
    raise InputError(
        f"{place}: there is no tool {brief(value)} (there are {list(offered)}). Add it to "
        "environment.tools, or if the column is not about tools, to data.ignore_columns."
        + suggestion(name, offered)
    )
