"""The tables that say what is measured, shown and kept."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from umbel.config.table import Float, Int, Table, listed

Kind = Literal[
    "no_signal",
    "saturated",
    "cut_off",
    "overrun",
    "collapse",
    "hacking",
    "length",
    "repetition",
    "kl",
    "clipping",
    "spike",
    "forgetting",
    "source_worse",
    "sampler_gap",
    "tool_unused",
    "tool_failing",
    "out_of_turns",
    "environment_failing",
]
Tracker = Literal["wandb", "tensorboard", "mlflow"]


class EvaluationConfig(Table):
    """Scoring of `data.eval`, before the first step and after the last. See
    [Watching a run](monitoring.md)."""

    either = ("every", "every_epochs")

    every: Int | None = Field(default=None, ge=0)
    """Also every so many steps, by default 50. 0 is off."""
    every_epochs: Float | None = Field(default=None, gt=0)
    """The same in passes over the data."""
    samples: Int = Field(default=4, ge=1)
    """Sampled completions per prompt."""
    greedy: bool = True
    """Also score each prompt's greedy completion."""
    max_prompts: Int = Field(default=256, ge=1)
    """A larger held-out set is sampled down to this many prompts, the same ones every time."""
    metric: str | None = Field(default=None, min_length=1)
    """What makes a checkpoint best. By default `eval/reward`, or with no rewards `eval/loss`."""
    lower_is_better: bool | None = None
    """By default true for `eval/loss` only."""
    patience: Int | None = Field(default=None, ge=1)
    """Stop after this many evaluations in a row that did not improve on `metric`."""

    @model_validator(mode="after")
    def _default_every(self) -> Self:
        return self.resolve(every=50) if self.every is None and not self.every_epochs else self

    @field_validator("metric")
    @classmethod
    def _prefixed(cls, metric: str | None) -> str | None:
        return metric and f"eval/{metric.removeprefix('eval/')}"


class DiagnosisConfig(Table):
    """See [Findings](monitoring.md#findings)."""

    text: str | None = Field(default=None, min_length=1)
    """A text file whose loss should not rise. By default a built-in English paragraph."""
    text_every: Int = Field(default=10, ge=0)
    """Measure that loss every so many steps. 0 is off."""
    ignore: Annotated[list[Kind], BeforeValidator(listed)] = Field(default=[])
    """Kinds of finding not to raise. `hacking` is reward hacking."""


class CheckpointConfig(Table):
    """One is also written when a run ends or is stopped. See [Checkpoints](checkpoints.md)."""

    either = ("every", "every_epochs")

    every: Int | None = Field(default=None, ge=0)
    """Write one every so many steps. 0 is off."""
    every_epochs: Float | None = Field(default=None, gt=0)
    """The same in passes over the data."""
    every_minutes: Float = Field(default=15.0, ge=0)
    """And after the first step that ends this long after the last one. 0 is off."""
    keep: Int = Field(default=2, ge=0)
    """How many of the newest stay, beside the best. At 0 none is ever written."""
    final: Literal["last", "best"] = "last"
    """Whose weights a finished run leaves in `final/`."""


class LoggingConfig(Table):
    """What is shown and kept. `metrics.jsonl` always gets every step."""

    report_to: Annotated[list[Tracker], BeforeValidator(listed)] = Field(default=[])
    """Any of `wandb`, `tensorboard` and `mlflow`."""
    project: str | None = Field(default=None, min_length=1)
    """The trackers' project or experiment. By default their own setting, or `umbel`."""
    name: str | None = Field(default=None, min_length=1)
    """The run's name in the trackers and the report. By default its folder's."""
    folder: str | None = Field(default=None, min_length=1)
    """Where TensorBoard's files go. By default `tensorboard/` in the run's folder."""
    every: Int = Field(default=1, ge=1)
    """Print a line, and tell the trackers, every so many steps."""
    samples_every: Int = Field(default=10, ge=0)
    """Print and log completions at the first step and then every so many. 0 is off."""
    groups: Int | None = Field(default=None, ge=0)
    """How many of a step's groups go to `completions.jsonl`. By default all."""
    share_wandb: bool = False
    """Log into the program's own `wandb.run`, opening it if there is none, and leave it open."""

    @field_validator("report_to", mode="before")
    @classmethod
    def _none_is_no_tracker(cls, names: object) -> object:
        return [] if names in (None, "none", ["none"]) else names
