"""Pass what happens in a run to its logs, its diagnosis and its listeners."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from umbel.config import Config
from umbel.distributed.world import World
from umbel.errors import InputError, brief
from umbel.monitoring.console import ConsoleLogger
from umbel.monitoring.diagnosis import Diagnosis
from umbel.monitoring.listener import Control, Finding, Listener, Record
from umbel.monitoring.metrics import group_line
from umbel.monitoring.report.writer import ReportWriter
from umbel.monitoring.thumbnails import save_thumbnails
from umbel.monitoring.tracking import TrackerListener
from umbel.store.folder import COMPLETIONS, FINDINGS, METRICS, RunFolder, plain
from umbel.store.logs import Line, read_lines


def checked_listeners(listeners: Any) -> list[Listener]:
    listed = list(listeners) if isinstance(listeners, list | tuple) else [listeners]
    for listener in (each for each in listed if not isinstance(each, Listener)):
        raise InputError(
            f"listeners: found {brief(listener)}. Pass instances of subclasses of umbel.Listener."
        )
    return listed


class EventDispatcher:
    def __init__(
        self,
        config: Config,
        diagnosis: Diagnosis,
        folder: RunFolder,
        console: ConsoleLogger,
        listeners: Sequence[Listener],
        world: World,
    ) -> None:
        self._folder, self._console = folder, console
        console.configure(config)
        self._groups_per_step = config.logging.groups
        self._diagnosis = diagnosis
        trackers = [
            TrackerListener(name, config, folder, console.warn)
            for name in dict.fromkeys(config.logging.report_to)
        ]
        everyone = [console, ReportWriter(folder, console), *trackers, *listeners]
        self._listeners = everyone if world.is_main else []

    @contextmanager
    def listening(self, control: Control) -> Iterator[None]:
        with ExitStack() as stack:
            for listener in self._listeners:
                listener.on_start(control)
                stack.callback(self._end, listener)
            yield

    def restore(self, lines: Sequence[Line], since: int) -> None:
        """The metrics from before the run was resumed. Scores compare from step `since` on."""
        self._diagnosis.restore(lines, read_lines(self._folder.path / FINDINGS), since)
        for line in lines:
            self._console.restore(line)

    def write(self, record: Record) -> list[Finding]:
        kept = self._groups_per_step if record.split == "train" else None
        opening = {"step": record.step, "split": record.split}
        lines = map(group_line, record.groups[:kept], record.advantages)
        self._folder.append(COMPLETIONS, (opening | line for line in lines))
        save_thumbnails(self._folder.path, record.groups[:kept])
        self._folder.append(METRICS, [record.metrics])
        if findings := self._diagnosis.observe(plain(record.metrics), record.groups):
            self._folder.append(FINDINGS, map(asdict, findings))
        return findings

    def on_record(self, record: Record, findings: Sequence[Finding]) -> None:
        for listener in self._listeners:
            listener.on_record(record)
            for finding in findings:
                listener.on_finding(finding)

    def on_activity(self, activity: str) -> None:
        for listener in self._listeners:
            listener.on_activity(activity)

    def on_checkpoint(self, step: int, path: Path) -> None:
        for listener in self._listeners:
            listener.on_checkpoint(step, path)

    def _end(self, listener: Listener) -> None:
        status = self._folder.about["status"]
        listener.on_end(status if status in ("finished", "stopped") else "failed")
