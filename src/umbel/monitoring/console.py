"""What a person sees during a run: a line per step, samples, and on a terminal a progress bar."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from umbel.config import Config
from umbel.monitoring.listener import Listener, Record
from umbel.objective.advantages import spread
from umbel.terminal import make_console, one_line, printable

_SAMPLES_SHOWN = 4


class Display(Listener):
    def __init__(self, config: Config) -> None:
        self._logging, self._evaluate_every = config.logging, config.evaluation.every
        self._console = make_console()
        self._steps = 0
        self._step_seconds: deque[float] = deque(maxlen=20)
        self._first_evaluation: Record | None = None
        self._evaluation_seconds = 0.0
        self._progress = Progress(
            SpinnerColumn("line"),
            TextColumn("{task.fields[reward]}", style="bold"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[left]}"),
            TextColumn("{task.description}", style="dim"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._progress.add_task("", reward="", left="")

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text, self._console.encoding), style=style, soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    @contextmanager
    def showing(self, steps: int) -> Iterator[None]:
        self._steps = steps
        self._progress.update(self._task, total=steps)
        self.say(
            "Watch the reward and the gradient norm. In GRPO a loss near zero is normal.", "dim"
        )
        if self._console.is_terminal:
            with self._progress:
                yield
        else:
            yield

    def on_activity(self, activity: str) -> None:
        self._progress.update(self._task, description=activity)

    def on_record(self, record: Record) -> None:
        if record.split == "eval":
            self._show_evaluation(record)
            return
        self._step_seconds.append(record.metrics["seconds"] or 0)
        reward = f"reward {_shown(record.metrics['reward'])}"
        left = f"{timedelta(seconds=round(self._seconds_left(record.step)))} left"
        self._progress.update(self._task, completed=record.step, reward=reward, left=left)
        if _due(record.step, self._logging.every) or record.step == self._steps:
            self.say(self._step_line(record) + ("" if self._console.is_terminal else f"  {left}"))
        if _due(record.step, self._logging.samples_every):
            self._show_group(record)

    def _step_line(self, record: Record) -> str:
        line = (
            "step {step:>{digits}}/{steps}  reward {shown} +/- {reward_std:.2f}  "
            "grad {grad_norm:.3g}  flat {flat_groups:.0%}  length {length:.0f}  "
            "cut {truncated:.0%}  {seconds:.1f}s"
        )
        shown, digits = _shown(record.metrics["reward"]), len(str(self._steps))
        return line.format(**record.metrics, shown=shown, steps=self._steps, digits=digits)

    def _seconds_left(self, step: int) -> float:
        every = self._evaluate_every or self._steps
        evaluations = len(range(step // every * every + every, self._steps, every)) + 1
        steps = self._steps - step
        return steps * fmean(self._step_seconds) + evaluations * self._evaluation_seconds

    def _show_evaluation(self, record: Record) -> None:
        first = self._first_evaluation = self._first_evaluation or record
        self._evaluation_seconds = record.metrics["eval/seconds"] or 0
        keys = {"reward": "eval/reward"}
        if len(record.groups[0].rewards) > 1:
            keys |= {name: f"eval/rewards/{name}" for name in record.groups[0].rewards}
        parts = [
            f"{name} {_shown(record.metrics[key])}"
            + ("" if record is first else f" (from {_shown(first.metrics[key])})")
            for name, key in keys.items()
        ]
        self.say(f"held out at step {record.step}: {'  '.join(parts)}", "bold")

    def _show_group(self, record: Record) -> None:
        """The group that teaches most: its best and its worst completions."""
        group = max(record.groups, key=lambda group: spread(group.scores))
        order = sorted(range(len(group.scores)), key=lambda i: _rank(group.scores[i]))
        if len(order) > _SAMPLES_SHOWN:
            order = order[: _SAMPLES_SHOWN // 2] + order[-_SAMPLES_SHOWN // 2 :]
        given = group.prompt.given
        asked = given if isinstance(given, str) else str(given[-1].get("content"))
        width = max(40, self._console.width - 11) if self._console.is_terminal else 200
        self.say(f"   prompt  {one_line(asked, width)}", "cyan")
        for index in order:
            text = one_line(group.completions[index].text, width)
            self.say(f"  {_shown(group.scores[index]):>7}  {text}", "dim")


def _due(step: int, every: int) -> bool:
    return every > 0 and (step == 1 or step % every == 0)


def _rank(score: float | None) -> float:
    return float("inf") if score is None else -score


def _shown(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
