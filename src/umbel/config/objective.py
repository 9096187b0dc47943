"""The `objective` table: independent choices over one loss, and the presets that name them."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from umbel.config.table import Float, Int, Keywords, NameOrFunction, Table

PRESET_KEYS = "baseline", "scale", "ratio", "surrogate", "clip_low", "clip_high", "average"
_ROWS = {
    "grpo": ("group", "group", "token", "clipped", 0.2, 0.2, "sequence"),
    "dr_grpo": ("group", "none", "token", "clipped", 0.2, 0.2, "max_tokens"),
    "dapo": ("group", "group", "token", "clipped", 0.2, 0.28, "token"),
    "gspo": ("group", "group", "sequence", "clipped", 3e-4, 4e-4, "sequence"),
    "cispo": ("group", "group", "token", "cispo", 1.0, 4.0, "token"),
    "sapo": ("group", "group", "token", "sapo", 0.2, 0.28, "sequence"),
    "rloo": ("leave_one_out", "none", "product", "clipped", 0.2, 0.2, "sequence"),
    "listwise": ("group", "group", "token", "listwise", 0.2, 0.28, "token"),
    "sft": ("none", "none", "token", "cross_entropy", 0.2, 0.28, "token"),
}
PRESETS = {name: dict(zip(PRESET_KEYS, row, strict=True)) for name, row in _ROWS.items()}

_WITH_RATIO = "clipped", "cispo", "sapo"
_SURROGATES_THAT_READ = {
    **dict.fromkeys(("baseline", "scale", "ratio", "correction", "advantage"), _WITH_RATIO),
    "loss": (*_WITH_RATIO, "cross_entropy"),
    "beta": (*_WITH_RATIO, "listwise"),  # the KL is estimated on the policy's own kind of text
    **dict.fromkeys(("clip_low", "clip_high"), ("clipped", "cispo")),
    "ratio_cap": ("clipped",),
    **dict.fromkeys(("sapo_positive", "sapo_negative"), ("sapo",)),
    **dict.fromkeys(("direction", "score_temperature", "length_normalize"), ("listwise",)),
}
_NEEDS = {
    "weight_kl": "beta",
    "skip_zero_advantage": "loss",
    "sync_alpha": "sync_every",
    **dict.fromkeys(("correction_level", "correction_min", "correction_max"), "correction"),
}
_REPLACED_BY = {
    **dict.fromkeys(("baseline", "scale", "population_spread"), "advantage"),
    "surrogate": "loss",
}


class ObjectiveConfig(Table):
    """The loss. The defaults shown are `dapo`'s. See [Objectives](objectives.md)."""

    algorithm: Literal[
        "grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "listwise", "sft"
    ] = "dapo"
    """A preset: values for the next seven keys, each of which overrides it. `sft` is a
    [supervised warm start](warm-start.md)."""
    baseline: Literal["group", "leave_one_out", "batch", "none"] = "group"
    """Whose mean is taken off a score to make its advantage."""
    scale: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation, plus 1e-4, the rest is divided by."""
    ratio: Literal["token", "sequence", "product"] = "token"
    """Policy over old: each token's own, or the completion's geometric mean or product of them."""
    surrogate: Literal["clipped", "cispo", "sapo", "listwise", "cross_entropy"] = "clipped"
    """How ratio and advantage become a loss."""
    clip_low: Float = Field(default=0.2, ge=0, le=1)
    """How far the ratio may fall below 1."""
    clip_high: Float = Field(default=0.28, ge=0)
    """How far it may rise above 1."""
    average: Literal["token", "sequence", "max_tokens", "sum"] = "token"
    """Over the step's tokens; or over its completions, of each one's mean, sum over
    `sampling.max_tokens`, or sum."""
    mask_truncated: bool = False
    """Leave truncated completions out of the loss. Their scores still count in the baseline."""
    population_spread: bool = False
    """For `scale`, take the variance over n, not n - 1."""
    ratio_cap: Float | None = Field(default=None, gt=1)
    """With `clipped`, also bound the ratio where the advantage is negative."""
    sapo_positive: Float = Field(default=1.0, gt=0)
    """SAPO's temperature where the advantage is positive."""
    sapo_negative: Float = Field(default=1.05, gt=0)
    """The same where it is negative."""

    advantage: NameOrFunction = None
    """`file.py:name` of [your own advantage](objectives.md#your-own-advantage-or-loss), in place
    of `baseline` and `scale`. In Python also the function."""
    loss: NameOrFunction = None
    """The same for each token's loss, in place of `surrogate`."""
    options: Keywords = Field(default={})
    """Further arguments for those two. Each gets the ones that it names."""
    skip_zero_advantage: bool = False
    """Your loss has no gradient where the advantage is 0, so such completions need no computing."""

    beta: Float = Field(default=0.0, ge=0)
    """The weight of the KL to the reference. At 0 there is no reference, unless `loss` asks."""
    weight_kl: bool = True
    """Multiply each token's KL by its ratio."""
    sync_every: Int | None = Field(default=None, ge=1)
    """Move the reference toward the policy every so many steps."""
    sync_alpha: Float = Field(default=0.6, gt=0, le=1)
    """The policy's share in that mix."""
    entropy_bonus: Float = 0.0
    """The mean entropy of the step's tokens, times this, is taken off the loss."""

    iterations: Int = Field(default=1, ge=1)
    """Passes over each rollout batch. With one pass of one update, training is on-policy."""
    updates: Int = Field(default=1, ge=1)
    """Optimizer updates in a pass, each on a mini-batch of the groups."""

    correction: Literal["none", "truncate", "mask"] | None = None
    """Importance sampling: weight the loss by old over sampler. A weight out of bounds is moved to
    the bound (`truncate`) or to 0 (`mask`). By default `truncate` with vLLM, else `none`."""
    correction_level: Literal["token", "sequence"] = "token"
    """Each token's own weight, or the completion's product of them."""
    correction_min: Float = Field(default=0.0, ge=0, le=1)
    """The weight's lower bound."""
    correction_max: Float = Field(default=3.0, ge=1)
    """Its upper bound."""

    direction: Literal["policy_to_target", "target_to_policy"] = "policy_to_target"
    """For `listwise`: KL(policy‖target), or KL(target‖policy)."""
    score_temperature: Float = Field(default=1.0, gt=0)
    """For `listwise`: divides the scores before their softmax."""
    length_normalize: bool = False
    """For `listwise`: a completion's mean log-prob instead of its sum."""

    @property
    def updates_per_step(self) -> int:
        return self.iterations * self.updates

    @property
    def is_supervised(self) -> bool:
        return self.algorithm == "sft"

    @property
    def corrects(self) -> bool:
        return self.correction in ("truncate", "mask")

    @model_validator(mode="before")
    @classmethod
    def _over_preset(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        given = {k: v for k, v in keys.items() if v is not None or k not in cls.model_fields}
        return PRESETS.get(str(given.get("algorithm")), {}) | given

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.is_supervised != (self.surrogate == "cross_entropy"):
            raise ValueError(
                'the cross_entropy surrogate and algorithm = "sft" go together. Remove surrogate.'
            )
        for key, surrogates in _SURROGATES_THAT_READ.items():
            if self.surrogate not in surrogates and self._is_changed(key):
                raise ValueError(
                    f"{key} has no effect with the {self.surrogate} surrogate, only with "
                    f"{' or '.join(surrogates)}. Remove it, or choose another algorithm."
                )
        for key, needed in _NEEDS.items():
            if self._is_changed(key) and not self._is_changed(needed):
                raise ValueError(f"{key} has no effect without {needed}. Set that, or remove it.")
        if self.sync_every and not (self.beta or self.loss):
            raise ValueError("sync_every has no effect without beta. Set that, or remove it.")
        if self.options and not (self.advantage or self.loss):
            raise ValueError("options has no effect without advantage or loss. Remove it.")
        for key, own in _REPLACED_BY.items():
            if self._is_changed(key) and self._is_changed(own):
                raise ValueError(f"{key} has no effect, as {own} takes its place. Remove one.")
        if self.surrogate == "listwise" and self._is_changed("average") and not self.beta:
            raise ValueError("with listwise, average applies only to the KL term. Remove it.")
        if self.baseline in ("batch", "none") and self.scale not in (self.baseline, "none"):
            raise ValueError(
                f'with baseline = "{self.baseline}", scale = "{self.scale}" would divide equal '
                f'scores by a spread of zero. Set scale = "{self.baseline}".'
            )
        if self.ratio_cap and self.ratio_cap <= 1 + self.clip_high:
            raise ValueError(f"ratio_cap must be above 1 + clip_high = {1 + self.clip_high:g}.")
        return self

    def _is_changed(self, key: str) -> bool:
        if key == "correction":
            return self.corrects
        usual = PRESETS[self.algorithm].get(key, type(self).model_fields[key].default)
        return getattr(self, key) != usual
