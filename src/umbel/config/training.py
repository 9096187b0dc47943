"""The tables that say how weights are updated and kept."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from umbel.config.table import Float, Int, Keywords, Strings, Table
from umbel.errors import brief

Beta = Annotated[Float, Field(ge=0, lt=1)]
_ADAM_BETAS = 0.9, 0.999


class LoraConfig(Table):
    """With this table, even an empty one, only an adapter trains. See [LoRA](lora.md)."""

    rank: Int | None = Field(default=None, ge=1)
    """The rank of each pair of matrices. By default 16."""
    alpha: Float | None = Field(default=None, gt=0)
    """Their product is scaled by `alpha / rank`. By default twice the rank."""
    targets: Any = None
    """A list of layer names, a regular expression for whole names, or `default` for PEFT's choice.
    Left out, it is `all-linear`, which takes in experts. See [Models](models.md#loras-targets)."""
    modules_to_save: Strings = Field(default=[])
    """Modules that train whole, beside the adapter."""
    rslora: bool = False
    """Scale by `alpha / sqrt(rank)` instead."""
    dora: bool = False
    """Also learn each output's magnitude."""
    dropout: Float = Field(default=0.0, ge=0, lt=1)
    """Accepted, and reported as having no effect: umbel trains without dropout."""
    options: Keywords = Field(default={})
    """Further arguments for PEFT's `LoraConfig`."""
    start_from: str | None = Field(default=None, min_length=1)
    """An adapter to train further: a folder, a run or a Hub id. It brings its own settings."""
    check_base: bool = True
    """Refuse a `start_from` that names another model as its base."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_a_new_adapter(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or keys.get("start_from"):
            return keys
        given = {k: v for k, v in keys.items() if v is not None or k not in cls.model_fields}
        return {"rank": 16, "targets": "all-linear"} | given

    @model_validator(mode="after")
    def _default_alpha(self) -> Self:
        if self.alpha is None and self.rank and not self.start_from:
            return self.resolve(alpha=2.0 * self.rank)
        return self

    @field_validator("targets")
    @classmethod
    def _names_or_pattern(cls, value: Any) -> str | list[str] | None:
        if value is None or (isinstance(value, str) and value):
            return value
        if isinstance(value, list | tuple | set) and all(isinstance(v, str) for v in value):
            return sorted(value)
        raise ValueError(f'found {brief(value)}. Write "all-linear" or ["q_proj", "v_proj"].')


class OptimizerConfig(Table):
    """The optimizer and its schedule, which counts updates."""

    either = ("warmup_steps", "warmup_ratio")

    name: Literal["adamw", "adamw_8bit", "adafactor", "lion", "lion_8bit", "rmsprop", "sgd"] = (
        "adamw"
    )
    """The 8-bit ones and `lion` need the extra `bitsandbytes`."""
    learning_rate: Float = Field(default=1e-6, ge=0)
    """The rate after warm-up. With LoRA the default is 1e-5. A warm start's are 20 times these."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` fall over the run."""
    final_ratio: Float = Field(default=0.0, ge=0, le=1)
    """The share of the rate that they fall to."""
    decay_start: Int | None = Field(default=None, ge=0)
    """The update at which the fall begins. By default the end of the warm-up."""
    decay_steps: Int | None = Field(default=None, ge=1)
    """How many updates it takes. By default the rest of the run."""
    warmup_steps: Int | None = Field(default=None, ge=0)
    """Updates over which the rate rises from zero."""
    warmup_ratio: Float | None = Field(default=None, ge=0, le=1)
    """The same as a share of all updates. Set this or `warmup_steps`."""
    adam_betas: tuple[Beta, Beta] = _ADAM_BETAS
    """Decay of AdamW's first and second moments."""
    weight_decay: Float = Field(default=0.0, ge=0)
    """Applies to matrices, not to biases and norms."""
    max_grad_norm: Float = Field(default=1.0, ge=0)
    """The gradient is scaled down to this norm. 0 is off."""
    options: Keywords = Field(default={})
    """Further arguments for the optimizer's class, such as `eps` or `momentum`."""

    @property
    def is_adam(self) -> bool:
        return self.name.startswith("adamw")

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        for key in ("final_ratio", "decay_start", "decay_steps"):
            if getattr(self, key) and self.schedule == "constant":
                raise ValueError(f"{key} has no effect on a constant schedule. Choose another.")
        if not self.is_adam and self.adam_betas != _ADAM_BETAS:
            raise ValueError(f"adam_betas has no effect on {self.name}. Use options, or remove it.")
        ours = {"lr": "learning_rate", "weight_decay": "weight_decay"}
        for option, key in (ours | {"betas": "adam_betas"} if self.is_adam else ours).items():
            if option in self.options:
                raise ValueError(f"options.{option} has a key of its own. Set optimizer.{key}.")
        return self


class MemoryConfig(Table):
    """How a step is cut to fit. These keys change speed, memory and rounding only."""

    pack_tokens: Int | None = Field(default=None, ge=1)
    """Tokens per forward and backward pass. By default chosen from the device and the prompts."""
    gradient_checkpointing: Literal["auto"] | bool = "auto"
    """Recompute each layer in the backward pass. `auto`: when a micro-batch might not fit
    otherwise."""
    sampling_rows: Int | None = Field(default=None, ge=1)
    """Completions sampled at once. By default 64 on a CPU and 128 on other devices. Up to twice as
    many episodes hold a KV cache, so that some decode while others wait for their tools."""
    check_fit: bool = True
    """Refuse a run that cannot fit its device, before the model loads."""
    replay_gigabytes: Float | None = Field(default=None, ge=0)
    """On a CPU, memory for keeping the sampler's forward pass, which the update then does not
    repeat. By default a sixth of the machine's and at most 2, or 0 if `pack_tokens` is set or
    `gradient_checkpointing` is true."""
