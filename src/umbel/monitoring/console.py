"""What a person sees during a run: a line per step, samples, findings and a progress bar."""

import html
import sys
from collections import deque
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from umbel.config import Config
from umbel.groups import Prompt, Transcript
from umbel.monitoring.episodes import ending_note, episode_line, shown_turns
from umbel.monitoring.listener import Control, Finding, Listener, Record, is_due
from umbel.monitoring.verdict import format_score, held_out_verdict, measures, reward_changes
from umbel.objective.advantages import spread
from umbel.store.logs import Line, is_evaluation
from umbel.system.terminal import ConsolePrinter, counted, in_notebook, one_line

_SAMPLES_SHOWN, _PROMPT_CHARACTERS = 4, 2000
_EPISODES_SHOWN, _TURNS_SHOWN, _SPEAKER_CHARACTERS = 2, 12, 21


class ConsoleLogger(ConsolePrinter, Listener):
    def __init__(self) -> None:
        super().__init__()
        self._steps = 0
        self._step_seconds: deque[float] = deque(maxlen=20)
        self._evaluation_seconds = 0.0

    def configure(self, config: Config) -> None:
        self._logging, self._evaluate_every = config.logging, config.evaluation.every
        self._offline = not config.trains_on_samples

    def restore(self, line: Line) -> None:
        if is_evaluation(line):
            self._evaluation_seconds = line["eval/seconds"]
        else:
            self._step_seconds.append(line["seconds"])

    def show_first_prompt(self, prompt: Prompt) -> None:
        text, half = prompt.text, _PROMPT_CHARACTERS // 2
        if (left_out := len(text) - _PROMPT_CHARACTERS) > 100:
            text = f"{text[:half]} [... {left_out:,} characters not shown ...] {text[-half:]}"
        size = counted(len(prompt.ids), "token")
        self.say(f"The first prompt, as the model sees it ({prompt.place}; {size})", "bold")
        self.say(text, "cyan")

    def on_start(self, control: Control) -> None:
        self._steps = control.steps
        if not self._offline:
            self.say(
                "Watch the reward and the gradient norm. In GRPO a loss near zero is normal.", "dim"
            )
        self._bar = ProgressBar(self.console, control.steps, control.first_step - 1)

    def on_activity(self, activity: str) -> None:
        self._bar.update(description=activity)

    def on_record(self, record: Record) -> None:
        self.restore(record.metrics)
        if record.split == "eval":
            self._show_evaluation(record.metrics)
            return
        key = "loss" if self._offline else "reward"
        left = f"{timedelta(seconds=round(self._seconds_left(record.step)))} left"
        headline = f"{key} {format_score(record.metrics[key])}"
        self._bar.update(completed=record.step, reward=headline, left=left)
        if is_due(record.step, self._logging.every) or record.step == self._steps:
            line = self._step_line(record, headline)
            self.say(line + ("" if self.console.is_terminal else f"  {left}"))
        if is_due(record.step, self._logging.samples_every) and not self._offline:
            self._show_group(record)

    def on_finding(self, finding: Finding) -> None:
        self.warn(f"{finding.seen}\n  Likely cause: {finding.cause}\n  Fix: {finding.fix}")

    def on_end(self, status: str) -> None:
        self._bar.close()

    def _step_line(self, record: Record, headline: str) -> str:
        line = (
            "step {step:>{digits}}/{steps}  {headline}"
            + ("" if self._offline else " +/- {reward_std:.2f}")
            + "  grad {grad_norm:.3g}"
            + ("  zero-var {flat_groups:.0%}" if "flat_groups" in record.metrics else "")
            + "  length {length:.0f}  cut {truncated:.0%}"
            + ("  turns {turns:.1f}" if "turns" in record.metrics else "")
            + ("  calls {tool_calls:.1f}" if record.metrics.get("tool_calls") else "")
            + ("  failed {tool_failures:.2f}" if record.metrics.get("tool_failures") else "")
            + "  unscored {unscored:.0%}" * bool(record.metrics.get("environment_failures"))
            + ("  kl {kl:.3g}" if "kl" in record.metrics else "")
            + ("  clip {clip_ratio:.1%}" if "clip_ratio" in record.metrics else "")
            + ("  replaced {replaced_groups}" if "replaced_groups" in record.metrics else "")
            + "  {seconds:.1f}s"
        )
        digits = len(str(self._steps))
        return line.format(**record.metrics, headline=headline, steps=self._steps, digits=digits)

    def _seconds_left(self, step: int) -> float:
        every = self._evaluate_every or self._steps
        evaluations = len(range(step // every * every + every, self._steps, every)) + 1
        steps = self._steps - step
        return steps * fmean(self._step_seconds) + evaluations * self._evaluation_seconds

    def _show_evaluation(self, line: Line) -> None:
        (name, headline), *others = measures(line).items()
        self.say(f"held out at step {line['step']}: {name} {headline}", "bold")
        for name, value in others:
            self.say(f"  {name:<{max(len(name) for name, _ in others)}}  {value}")
        if line.get("eval/change") is not None and line["step"] < self._steps:
            # After the last evaluation, the report's writer prints this instead.
            self.say("\n  ".join([held_out_verdict(line).text, *reward_changes(line)]))

    def _show_group(self, record: Record) -> None:
        """Show the best and the worst completions of the group whose scores vary most."""
        group = max(record.groups, key=lambda group: spread(group.scores))
        order = sorted(range(len(group.scores)), key=lambda i: _rank(group.scores[i]))
        shown = _EPISODES_SHOWN if group.completions[0].transcript else _SAMPLES_SHOWN
        if len(order) > shown:
            order = order[: shown // 2] + order[-shown // 2 :]
        given = group.prompt.given
        asked = given if isinstance(given, str) else str(given[-1].get("content"))
        self.say(f"   prompt  {one_line(asked, self.room(11))}", "cyan")
        for index in order:
            completion = group.completions[index]
            lines = [one_line(completion.text, self.room(11))]
            if completion.transcript:
                lines = episode_lines(completion.transcript, self.room(11))
            self.say(
                f"  {format_score(group.scores[index]):>7}  " + f"\n{'':11}".join(lines), "dim"
            )


def episode_lines(transcript: Transcript, width: int) -> list[str]:
    """A line for each turn. The middle of a long turn is left out, and that of a long episode."""
    episode = episode_line(transcript)
    turns = shown_turns(episode)
    speakers = [
        one_line(turn.speaker, _SPEAKER_CHARACTERS) + " failed" * (turn.kind == "failed")
        for turn in turns
    ]
    taken = max(map(len, speakers), default=0) + 2
    lines = [
        f"{speaker + ':':<{taken}}{one_line(turn.text, max(20, width - taken))}"
        for speaker, turn in zip(speakers, turns, strict=True)
    ]
    if (over := len(lines) - _TURNS_SHOWN) > 1:
        lines[_TURNS_SHOWN // 2 : -_TURNS_SHOWN // 2] = [f"[{over} more]"]
    return lines + [f"[{note}]" for note in [ending_note(episode)] if note]


def _rank(score: float | None) -> float:
    return float("inf") if score is None else -score


class ProgressBar:
    """rich's on a terminal, a display that updates in a notebook, and none elsewhere."""

    def __init__(self, console: Console, steps: int, done: int) -> None:
        self._steps = steps
        self._fields: dict[str, Any] = {
            "completed": done,
            "description": "",
            "reward": "",
            "left": "",
        }
        self._progress = Progress(
            SpinnerColumn("line"),
            TextColumn("{task.fields[reward]}", style="bold"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[left]}"),
            TextColumn("{task.description}", style="dim"),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._progress.add_task(total=steps, **self._fields)
        self._handle = None
        if in_notebook():
            display = sys.modules["IPython"].display.display
            self._handle = display(self._as_html(), raw=True, display_id=True)
        elif console.is_terminal:
            self._progress.start()

    def update(self, **fields: Any) -> None:
        self._fields |= fields
        self._progress.update(self._task, **fields)
        if self._handle:
            self._handle.update(self._as_html(), raw=True)

    def close(self) -> None:
        self.update(description="")
        if self._progress.live.is_started:
            self._progress.stop()

    def _as_html(self) -> dict[str, str]:
        done = self._fields["completed"]
        words = [f"{done}/{self._steps}", *map(self._fields.get, ("reward", "left", "description"))]
        text = " · ".join(filter(None, words))
        bar = f'<progress value="{done}" max="{self._steps}"></progress> {html.escape(text)}'
        return {"text/html": bar, "text/plain": text}
