"""Every config key: its type, its default and its documentation (see `reference.py`)."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from umbel.config.data import DataConfig
from umbel.config.table import Float, Int, Keywords, Strings, Table
from umbel.errors import brief

FORMAT_VERSION = 1


class ModelConfig(Table):
    """The model to train. `model = "NAME"` is short for `model.path`."""

    shorthand = "path"

    path: Any
    """A Hub id or a folder. In Python also a loaded model, whose weights are trained in place."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    tokenizer: Any = None
    """A Hub id, a folder or, in Python, a tokenizer. By default the model's own."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    fast_path: bool = True
    """`false` samples and trains with the model's own forward pass on padded rows."""

    @field_validator("path", "tokenizer")
    @classmethod
    def _name_or_object(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None and info.field_name == "tokenizer":
            return None
        if not (value and isinstance(value, str)) and not hasattr(value, "save_pretrained"):
            raise ValueError(f"expected a Hub id or a folder, found {brief(value)}. Name one.")
        return value


class RewardConfig(Table):
    """A list: write `[[rewards]]` above each one. See [Rewards](rewards.md)."""

    shorthand = "use"

    use: Any
    """`file.py:name`, `module.name` or a built-in. In Python also the function itself."""
    name: str | None = Field(default=None, min_length=1)
    """Its name in the metrics. By default the function's."""
    weight: Float = 1.0
    """What its score is multiplied by."""
    options: Keywords = Field(default={})
    """Keyword arguments for the built-in, the class or the function."""
    normalize: Literal["none", "group", "batch", "max"] = "none"
    """Before combining: standardise within the group or the step, or divide by the largest."""
    workers: Int | None = Field(default=None, ge=1)
    """Run it in this many processes at once."""
    timeout_seconds: Float | None = Field(default=None, gt=0)
    """Run it in a process of its own, and kill a call that takes longer, with its children."""
    on_error: Literal["stop", "skip"] | Float = "stop"
    """If it raises, crashes, times out or gives NaN: `stop`, `skip` (not scored), or a score."""

    @field_validator("use")
    @classmethod
    def _name_or_function(cls, value: Any) -> Any:
        if not isinstance(value, str) and not callable(value):
            raise ValueError(f"expected a function, found {brief(value)}. Write file.py:name.")
        return value


class ScoringConfig(Table):
    """How a completion's rewards become its score."""

    combine: Literal["sum", "mean", "product", "geometric_mean"] = "sum"
    """Weights multiply in a sum or mean, and are exponents in a product or geometric mean."""


class SamplingConfig(Table):
    """How completions are drawn. A step is `prompts` x `group_size` completions."""

    prompts: Int = Field(default=8, ge=1)
    """Prompts per step."""
    group_size: Int = 8
    """Completions per prompt, at least 2."""
    max_tokens: Int = Field(default=512, ge=1)
    """The longest completion."""
    temperature: Float = Field(default=1.0, gt=0)
    """Divides the logits, for sampling and for training alike."""
    top_p: Float | None = Field(default=None, gt=0, le=1)
    """Choose among the likeliest tokens that together hold this much probability."""
    top_k: Int | None = Field(default=None, ge=0)
    """Choose among this many likeliest tokens. 0 is off."""
    min_p: Float | None = Field(default=None, ge=0, le=1)
    """Leave out tokens less likely than this share of the likeliest one."""
    repetition_penalty: Float | None = Field(default=None, gt=0)
    """Above 1, makes tokens that are in the prompt or the completion less likely."""
    stop: Strings = Field(default=[])
    """A completion ends with the token that completes one of these strings, and keeps it."""
    engine: Literal["builtin", "plain"] = "builtin"
    """`builtin` shares each prompt within its group. `plain` is transformers' `generate`."""

    @field_validator("group_size")
    @classmethod
    def _comparable(cls, size: int) -> int:
        if size < 2:
            raise ValueError(f"found {size}, but a group needs two completions to compare. Try 8.")
        return size

    @field_validator("stop")
    @classmethod
    def _not_empty(cls, stop: list[str]) -> list[str]:
        if "" in stop:
            raise ValueError("an empty string would stop every completion at once. Remove it.")
        return stop


class ObjectiveConfig(Table):
    """The loss. See [Training](training.md)."""

    algorithm: Literal["dapo"] = "dapo"
    """The clipped loss, averaged over the step's tokens."""
    clip_low: Float = Field(default=0.2, ge=0, le=1)
    """How far the probability ratio may fall below 1."""
    clip_high: Float = Field(default=0.28, ge=0)
    """How far it may rise above 1."""


Beta = Annotated[Float, Field(ge=0, lt=1)]


class OptimizerConfig(Table):
    """AdamW and its schedule."""

    either = ("warmup_steps", "warmup_ratio")

    learning_rate: Float = Field(default=1e-6, ge=0)
    """The rate after warm-up."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` fall to zero over the run."""
    warmup_steps: Int | None = Field(default=None, ge=0)
    """Updates over which the rate rises from zero."""
    warmup_ratio: Float | None = Field(default=None, ge=0, le=1)
    """The same as a share of all updates. Set this or `warmup_steps`."""
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay of the first and second moments."""
    weight_decay: Float = Field(default=0.0, ge=0)
    """Applies to matrices, not to biases and norms."""
    max_grad_norm: Float = Field(default=1.0, ge=0)
    """The gradient is scaled down to this norm. 0 is off."""


class MemoryConfig(Table):
    """How a step is cut to fit. These keys change speed, memory and rounding only."""

    pack_tokens: Int | None = Field(default=None, ge=1)
    """Tokens per forward and backward pass. By default chosen from the device and the prompts."""
    gradient_checkpointing: Literal["auto"] | bool = "auto"
    """Recompute each layer in the backward pass. `auto`: when a pack might not fit otherwise."""
    sampling_rows: Int | None = Field(default=None, ge=1)
    """Completions sampled at once. By default 64 on a CPU and up to 512 on other devices."""


class EvaluationConfig(Table):
    """Scoring of `data.eval`, which happens before the first step and after the last."""

    every: Int = Field(default=50, ge=0)
    """Also every so many steps. 0 is off."""
    samples: Int = Field(default=4, ge=1)
    """Completions per prompt."""
    max_prompts: Int = Field(default=256, ge=1)
    """A larger held-out set is sampled down to this many prompts, the same ones every time."""


class LoggingConfig(Table):
    """What is shown and kept. `metrics.jsonl` always gets every step."""

    every: Int = Field(default=1, ge=1)
    """Print a line every so many steps."""
    samples_every: Int = Field(default=10, ge=0)
    """Print a sample group at the first step and then every so many. 0 is off."""
    groups: Int | None = Field(default=None, ge=0)
    """How many of a step's groups go to `completions.jsonl`. By default all."""


class Config(Table):
    """The keys outside any table."""

    either = ("steps", "epochs")

    format_version: Int = FORMAT_VERSION
    """The version of this file's format."""
    output: str | None = Field(default=None, min_length=1)
    """The run folder. By default a new one under `runs/`."""
    steps: Int | None = Field(default=None, ge=1)
    """How many batches to sample and train on."""
    epochs: Float | None = Field(default=None, gt=0)
    """The same in passes over the data, rounded up to whole steps. 1 if neither is set."""
    seed: Int = Field(default=0, ge=0, lt=2**63)
    """Decides the data order and every sampled token."""
    device: str = "auto"
    """A torch device such as `cpu`, `cuda:1` or `mps`. `auto` prefers an accelerator."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What the model computes in. `auto`: `bfloat16` where the hardware has it, else `float32`."""

    model: ModelConfig
    data: DataConfig
    rewards: list[RewardConfig]
    scoring: ScoringConfig = ScoringConfig()
    sampling: SamplingConfig = SamplingConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    memory: MemoryConfig = MemoryConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    logging: LoggingConfig = LoggingConfig()

    @field_validator("format_version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"found {version}; this umbel reads {FORMAT_VERSION}. Upgrade umbel.")
        return version

    @field_validator("device")
    @classmethod
    def _device_name(cls, device: str) -> str:
        if not re.fullmatch(r"[a-z]+(:\d+)?", device):
            raise ValueError(f"{device!r} is not a device. Write auto, cpu, cuda, cuda:1 or mps.")
        return device

    @field_validator("rewards", mode="before")
    @classmethod
    def _some_rewards(cls, rewards: Any) -> Any:
        if not isinstance(rewards, list | tuple) and rewards is not None:
            return [rewards]
        if not rewards:
            raise ValueError('there is none. Add one, such as [[rewards]] use = "rewards.py:name".')
        return rewards

    @model_validator(mode="after")
    def _combinable(self) -> Self:
        for number, reward in enumerate(self.rewards):
            signed = reward.weight < 0 or reward.normalize in ("group", "batch")
            if signed and self.scoring.combine in ("product", "geometric_mean"):
                raise ValueError(
                    f"rewards.{number}: a negative weight or a standardised score has no meaning "
                    f'in {self.scoring.combine}. Use scoring.combine = "sum", or normalize = "max".'
                )
        return self
