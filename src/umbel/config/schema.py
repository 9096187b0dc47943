"""Every config key: its type, its default and its text in `docs/config.md`."""

import re
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from umbel.config.data import DataConfig
from umbel.config.environment import EnvironmentConfig
from umbel.config.execution import ExecutionConfig
from umbel.config.monitoring import (
    CheckpointConfig,
    DiagnosisConfig,
    EvaluationConfig,
    LoggingConfig,
)
from umbel.config.objective import ObjectiveConfig
from umbel.config.scaling import IN_PROCESS_KEYS, SERVER_KEYS, DistributedConfig, VllmConfig
from umbel.config.table import Float, Int, Keywords, Strings, Table, as_list
from umbel.config.training import LoraConfig, MemoryConfig, OptimizerConfig
from umbel.errors import brief

FORMAT_VERSION = 1
# The default learning rate, by whether the run is supervised and whether it trains an adapter.
_RATES = {(False, False): 1e-6, (False, True): 1e-5, (True, False): 2e-5, (True, True): 2e-4}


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
    quantize: Literal["4bit", "8bit"] | None = None
    """Hold the base weights in fewer bits, under `lora`. Needs the extra `bitsandbytes`."""
    fast_path: bool = True
    """`false` samples and trains with the model's own forward pass on padded rows."""
    train_vision: bool = False
    """Also train the [vision tower](images.md#the-vision-tower) and its projector."""
    processor_options: Keywords = Field(default={})
    """For the image processor, as in `{ do_image_splitting = false }`."""

    @property
    def has_adapter(self) -> bool:
        """Whether `path` is a `PeftModel`, which brings an adapter of its own."""
        return hasattr(self.path, "get_base_model")

    @field_validator("quantize", mode="before")
    @classmethod
    def _bits(cls, value: Any) -> Any:
        spellings = {"4": "4bit", "nf4": "4bit", "8": "8bit", "int8": "8bit", "False": None}
        return spellings.get(str(value), value)

    @field_validator("path", "tokenizer")
    @classmethod
    def _name_or_object(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None and info.field_name == "tokenizer":
            return None
        if not (value and isinstance(value, str)) and not hasattr(value, "save_pretrained"):
            raise ValueError(f"expected a Hub id or a folder, found {brief(value)}. Name one.")
        return value


class RewardConfig(Table):
    """A list: write `[[rewards]]` above each one. See [Rewards](rewards.md). With none, an
    [environment](agents.md) gives the reward, or the data holds [scored groups](offline.md)."""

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
    on_nan: Literal["skip"] | None = None
    """`skip` takes NaN to mean not scored, as TRL does. By default it is an error."""
    completions: Literal["text", "parsed"] | None = None
    """What a batch function gets if the prompts are messages. By default a message with the whole
    text; `text` gives strings; `parsed` uses the tokenizer's response template, as TRL does."""

    @property
    def is_signed(self) -> bool:
        """Whether its weight or its normalising can make a score negative."""
        return self.weight < 0 or self.normalize in ("group", "batch")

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
    main: str | None = Field(default=None, min_length=1)
    """The name of the reward that says whether the task is done. By default the first with the
    largest weight."""
    pass_score: Float = 1.0
    """A completion passes, as in pass@k, if that reward gives it at least this."""


class SamplingConfig(Table):
    """How rollouts are sampled. A step is `prompts` x `group_size` completions."""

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
    end_of_turn: bool = False
    """Also end at the special token with which the chat template closes an answer."""
    engine: Literal["builtin", "plain", "vllm", "vllm-server"] = "builtin"
    """`builtin` computes a prompt and its KV cache once for the whole group. `plain` is
    transformers' `generate`. For the others see [vLLM](vllm.md)."""
    lag: Int = Field(default=0, ge=0, le=1)
    """With vLLM, 1 [samples the next step](vllm.md#overlap) during this step's update."""
    replace_flat: bool = False
    """Dynamic sampling: sample further prompts in place of zero-variance groups."""
    max_prompts: Int | None = Field(default=None, ge=1)
    """The most prompts that such a step samples. By default four times `prompts`."""

    @property
    def filters(self) -> list[str]:
        """The keys that are set so as to steer the choice of tokens."""
        neutral = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
        return [key for key, value in neutral.items() if getattr(self, key) not in (None, value)]

    @property
    def most_prompts(self) -> int:
        return self.max_prompts or 4 * self.prompts

    @model_validator(mode="after")
    def _room_for_dynamic_sampling(self) -> Self:
        if self.max_prompts and not self.replace_flat:
            raise ValueError("max_prompts has no effect without replace_flat. Set it to true.")
        if self.most_prompts <= self.prompts:
            raise ValueError(
                f"max_prompts leaves no room to replace. Raise it over {self.prompts}."
            )
        return self

    @field_validator("group_size")
    @classmethod
    def _at_least_two(cls, size: int) -> int:
        if size < 2:
            raise ValueError(f"found {size}, but a group needs two completions to compare. Try 8.")
        return size

    @field_validator("stop")
    @classmethod
    def _not_empty(cls, stop: list[str]) -> list[str]:
        if "" in stop:
            raise ValueError("an empty string would stop every completion at once. Remove it.")
        return stop


class Config(Table):
    """The keys outside any table."""

    either = ("steps", "epochs")

    format_version: Int = FORMAT_VERSION
    """The version of this file's format."""
    output: str | None = Field(default=None, min_length=1)
    """The run folder. By default a new one under `runs/`."""
    steps: Int | None = Field(default=None, ge=1)
    """How many rollout batches to sample and train on."""
    epochs: Float | None = Field(default=None, gt=0)
    """The same in passes over the data, rounded up to whole steps. 1 if neither is set."""
    seed: Int = Field(default=0, ge=0, lt=2**63)
    """Decides the data order and every sampled token."""
    device: str = "auto"
    """A torch device such as `cpu`, `cuda:1` or `mps`. `auto` prefers an accelerator."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What the model computes in. `auto`: `bfloat16` where the hardware has it, `float16` on a GPU
    such as the T4, else `float32`."""

    model: ModelConfig
    data: DataConfig
    rewards: list[RewardConfig] = Field(default=[])
    environment: EnvironmentConfig | None = None
    scoring: ScoringConfig = ScoringConfig()
    sampling: SamplingConfig = SamplingConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    memory: MemoryConfig = MemoryConfig()
    execution: ExecutionConfig = ExecutionConfig()
    distributed: DistributedConfig = DistributedConfig()
    vllm: VllmConfig = VllmConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    diagnosis: DiagnosisConfig = DiagnosisConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()

    @model_validator(mode="before")
    @classmethod
    def _no_data_for_an_environment(cls, value: Any) -> Any:
        """One whose `reset` makes the prompts needs no rows."""
        if not isinstance(value, dict) or not (environment := value.get("environment")):
            return value
        table = dict(environment) if isinstance(environment, dict | Table) else {"use": True}
        if not table.get("use"):
            return value
        data = {} if value.get("data") is None else value["data"]
        return value | {"data": {"train": None} | data} if isinstance(data, dict) else value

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

    @property
    def offline(self) -> bool:
        """Whether the data brings its own scored completions, so that nothing is sampled."""
        return not self.samples and not self.supervised

    @property
    def supervised(self) -> bool:
        """Whether the data brings the answers to train on. Rewards then serve only to evaluate."""
        return self.objective.is_supervised

    @property
    def samples(self) -> bool:
        """Whether completions are sampled and scored, in training or in evaluation."""
        environments = self.environments.values()
        return bool(self.rewards) or any(each.use or not self.supervised for each in environments)

    @property
    def trains_on_samples(self) -> bool:
        return self.samples and not self.supervised

    @property
    def environments(self) -> dict[str, EnvironmentConfig]:
        """The `environment` table and the sources' own, each under its dotted key."""
        sources = self.data.sources("train") | self.data.sources("eval")
        return ({"environment": self.environment} if self.environment else {}) | {
            f"{key}.environment": source.environment.with_limits_of(self.environment)
            for key, source in sources.items()
            if source.environment
        }

    @property
    def uses_vllm(self) -> bool:
        return self.sampling.engine.startswith("vllm") and self.samples

    @property
    def uses_own_sampler(self) -> bool:
        """Whether completions are sampled from the trainer's own copy of the model."""
        return self.samples and not self.uses_vllm

    @property
    def trains_adapter(self) -> bool:
        return bool(self.lora) or self.model.has_adapter

    @property
    def unread_vllm_keys(self) -> list[str]:
        """The keys of `vllm` that are set, though the chosen engine does not read them."""
        others = {"vllm": SERVER_KEYS, "vllm-server": IN_PROCESS_KEYS}
        keys = others[self.sampling.engine] if self.uses_vllm else VllmConfig.model_fields
        return [key for key in keys if getattr(self.vllm, key) != getattr(VllmConfig(), key)]

    _listed = field_validator("rewards", mode="before")(as_list)

    @field_validator("lora", mode="before")
    @classmethod
    def _true_is_defaults(cls, lora: Any) -> Any:
        return ({} if lora else None) if isinstance(lora, bool) else lora

    @model_validator(mode="after")
    def _default_rate(self) -> Self:
        if "learning_rate" in self.optimizer.model_fields_set:
            return self
        rate = _RATES[self.supervised, self.trains_adapter]
        return self.resolve(optimizer=self.optimizer.model_copy().resolve(learning_rate=rate))

    @model_validator(mode="after")
    def _correction_for_vllm(self) -> Self:
        objective = self.objective
        has_ratio = objective.surrogate not in ("listwise", "cross_entropy")
        if self.uses_vllm and objective.correction is None and has_ratio:
            return self.resolve(objective=objective.model_copy(update={"correction": "truncate"}))
        return self

    @model_validator(mode="after")
    def _keys_of_the_mode(self) -> Self:
        """Each key that only training on samples, on scored groups or on targets reads."""
        online_keys = {
            "sampling.replace_flat": self.sampling.replace_flat,
            "objective.correction": self.objective.corrects,
            "scoring.combine": self.scoring.combine != "sum" and not self.samples,
            "sampling.lag": self.sampling.lag,
            "data.curriculum": self.data.curriculum,
        }
        for key in (key for key, on in online_keys.items() if on and not self.trains_on_samples):
            fix = (
                "Remove it for a warm start"
                if self.supervised
                else "Add a reward, or remove the key"
            )
            raise ValueError(f"{key}: it needs sampled groups. {fix}.")
        sources = self.data.sources("train") | self.data.sources("eval")
        for key, table in ({"data": self.data} | sources).items():
            if table.target and not self.supervised:
                raise ValueError(
                    f"{key}.target: only a warm start trains on it. Set objective.algorithm = "
                    '"sft", or remove it.'
                )
        if not self.data.add_eos and not self.offline:
            raise ValueError("data.add_eos: it is for scored completions in the data. Remove it.")
        if self.data.max_sequence_tokens and self.trains_on_samples:
            raise ValueError(
                "data.max_sequence_tokens: it cuts completions that come with the data. "
                "Sampled ones end at sampling.max_tokens; remove it."
            )
        return self

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        for key in (key for key, each in self.data.sources("eval").items() if each.weight):
            raise ValueError(f"{key}.weight: each held-out prompt counts once. Remove it.")
        if self.objective.updates > self.sampling.prompts:
            raise ValueError(
                f"objective.updates: each of {self.objective.updates} needs a group, but a step "
                f"has {self.sampling.prompts}. Lower it, or raise sampling.prompts."
            )
        if self.lora and self.model.has_adapter:
            raise ValueError("lora: the model object already has an adapter. Remove one of them.")
        if self.model.quantize and not isinstance(self.model.path, str):
            raise ValueError("model.quantize: it applies on loading. Name the model, or remove it.")
        return self

    @model_validator(mode="after")
    def _rewards_can_be_multiplied(self) -> Self:
        for number, reward in enumerate(self.rewards):
            if reward.is_signed and self.scoring.combine in ("product", "geometric_mean"):
                other = "a weight of 0 or more" if reward.weight < 0 else 'normalize = "max"'
                raise ValueError(
                    f"rewards.{number}: a negative weight or a standardised score has no meaning "
                    f'in {self.scoring.combine}. Use scoring.combine = "sum", or {other}.'
                )
        return self
