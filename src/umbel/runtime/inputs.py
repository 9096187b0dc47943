"""Read and check everything that can be checked before the model's weights load."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from umbel.config import Config
from umbel.data import scored
from umbel.data.curriculum import Curriculum
from umbel.data.encoding import Encoder
from umbel.data.examples import ExampleReader
from umbel.data.formatting import ROWS_CHECKED
from umbel.data.media import MediaCheck
from umbel.data.mixture import MixedPrompts, MixedRows
from umbel.data.prompts import LengthLimit, Prompts, PromptSupply
from umbel.data.rows import NumberedRows, Rows
from umbel.data.source import Source
from umbel.data.splits import load_splits
from umbel.data.targets import tools_in
from umbel.data.validation import PromptValidator
from umbel.distributed.launch import launched_processes
from umbel.distributed.replicas import Replicas
from umbel.distributed.world import World
from umbel.environments.checks import check_environments, with_blank_rows
from umbel.environments.loading import Environments
from umbel.errors import InputError
from umbel.evaluation.forgetting import text_pieces
from umbel.evaluation.overlap import Overlap
from umbel.groups import Prompt
from umbel.model.loading import context_tokens, load_architecture, require_same_vocabulary
from umbel.objective.checks import checked_functions
from umbel.rewards.scoring import Scorer
from umbel.rollouts.choosing import make_rollout
from umbel.rollouts.openings import Openings
from umbel.rollouts.rollout import Rollout, RolloutParts
from umbel.runtime.loaded import adapter_for, images_for, tokenizer_for
from umbel.sampling.engine import SharedEngine
from umbel.sampling.vllm.choosing import check_lag, check_settings
from umbel.system.importing import require_extra
from umbel.training.algorithms import check_algorithm
from umbel.training.resuming import data_fingerprint


class Inputs:
    """The environments, the rewards and the prompts, which the caller closes. With `held_out_only`,
    `data.train` is read only to split it."""

    def __init__(
        self,
        config: Config,
        started: datetime,
        warn: Callable[[str], None],
        held_out_only: bool = False,
    ) -> None:
        self._config, self._warn = config, warn
        with ExitStack() as stack:
            self.environments = stack.enter_context(closing(Environments(config, warn)))
            episodes = self.environments.for_scoring
            scorer = Scorer(config.rewards, config.scoring, warn, lambda: self.tokenizer, episodes)
            self.scorer = stack.enter_context(closing(scorer))
            if not scorer.rewards and config.samples:
                raise InputError(
                    "rewards: there is none, and no environment gives one. Add a reward, or use a "
                    "class that has `step` or `get_reward`."
                )
            self._read(started, held_out_only)
            self.close = stack.pop_all().close

    def _read(self, started: datetime, held_out_only: bool) -> None:
        config, warn, data = self._config, self._warn, with_blank_rows(self._config)
        columns = scored.COLUMNS if config.offline else self.scorer.columns
        columns, most = {*columns, *self.environments.columns}, config.evaluation.max_prompts
        self._rewards = {
            key: self.scorer.chosen(data.rewards_of(key), f"{key}.rewards")
            for key in data.sources("train") | data.sources("eval")
        }
        splits = load_splits(
            data,
            config.seed,
            columns,
            lambda: self.tokenizer,
            warn,
            held_out_only,
            most,
            config.environment,
            config.supervised,
        )
        self.rows = {name: self._checked(name, rows) for name, rows in splits.items()}
        sources = dict.fromkeys(source for rows in splits.values() for source in rows.sources)
        for source in sources:
            source.formatter.check(source.rows, warn)
        self._targets = {
            source: source.target_formatter(config.samples)
            for source in (sources if config.supervised else ())
        }
        for source, targets in self._targets.items():
            targets.check(source.rows)
        self._shapes: set[Any] = set()  # with the rewards that they were checked for
        for rows in self.rows.values():
            for part in rows.parts if isinstance(rows, MixedRows) else [rows]:
                names = self._rewards[part.sources[0].key] if data.is_mixture else None
                self.scorer.check(part, names)
                self._shapes |= {(shape, names) for shape in part.shapes}
        check_environments(self.environments, list(sources), config, warn)

        architecture = load_architecture(config.model)
        require_same_vocabulary(architecture, self.tokenizer)
        self.adapter = adapter_for(config, warn)
        self._context = context_tokens(architecture)
        max_tokens = config.sampling.max_tokens if config.samples else 0
        self._limit = LengthLimit(self._context, max_tokens, data.max_prompt_tokens)
        self.environments.images = self.images = images = images_for(config, architecture)
        self._encoder = Encoder(
            self.tokenizer, data.chat, data.chat_template_args, started, warn, images
        )
        self._openings = Openings(self.environments, self._encoder, self._context)
        media = MediaCheck(data.ignore_columns, columns, architecture, warn, images)
        self._validator = PromptValidator(self._encoder, media, _gold_options(config), cache(warn))
        for source in sources:
            self._validator.check_source(source)
        self.held_out: list[Prompt] = []
        if "eval" in splits:
            self.held_out = self.prompts_of("eval", len(splits["eval"]) > most).take_distinct(most)

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_for(self._config)

    @cached_property
    def reader(self) -> scored.Reader:
        """Of the completions that come with the data."""
        data, limit = self._config.data, replace(self._limit, max_tokens=0)
        if self._config.supervised:
            return ExampleReader(self._openings.chat_for, limit, data, cache(self._warn))
        return scored.GroupReader(self.tokenizer, limit, data)

    def prompts_of(
        self, split: str, shuffle: bool, curriculum: Curriculum | None = None
    ) -> PromptSupply:
        rows, seed = self.rows[split], self._config.seed

        def prompts(part: Rows, key: tuple[int, ...], start: int) -> Prompts:
            given = key if shuffle else None, self._warn, curriculum, start
            return Prompts(part, self._encoder, self._finished, *given)

        if not isinstance(rows, MixedRows):
            return prompts(rows, (seed,), 0)
        parts = [prompts(part, (seed, n), rows.starts[n]) for n, part in enumerate(rows.parts)]
        weights = rows.weights(self._warn) if split == "train" else [1.0] * len(parts)
        return MixedPrompts(parts, weights, self._warn)

    def rollout(
        self, engine: SharedEngine, weights: Replicas, world: World | None = None
    ) -> Rollout:
        parts = RolloutParts.of(engine, weights, self.scorer, self.tokenizer)
        return make_rollout(replace(parts, world=world or parts.world), self._openings)

    def _finished(self, prompt: Prompt, source: Source) -> Prompt:
        prompt = replace(prompt, rewards=self._rewards[source.key])
        if (shape := (tuple(prompt.row), prompt.rewards)) not in self._shapes:  # in a stream
            row = NumberedRows([(lambda _number: prompt.place, 0, prompt.row)])
            self.scorer.check(row, prompt.rewards)
            self._shapes.add(shape)
        self._validator.check(prompt, source)
        prompt = self._openings.prepare(prompt, self.environments.of_source(source.key))
        if targets := self._targets.get(source):
            prompt = targets.with_target(prompt)
            if not source.environment and (tools := tools_in(prompt, source.tools_column)):
                prompt = self._openings.chat_for(prompt).begin(prompt, tools).prompt
        if not self._config.trains_on_samples:
            self.reader.check(prompt)
        if self._config.trains_on_samples or (self._config.samples and not source.trains):
            self._limit.check(prompt)
        return prompt

    def _checked(self, name: str, rows: Rows) -> Rows:
        if self._config.offline and rows.is_stream:
            raise InputError(
                "rewards: there is none, but scored completions cannot come as a stream. Add a "
                "reward, or give them as a file, a list or a Dataset, without `streaming`."
            )
        if self._config.offline and isinstance(rows, MixedRows):
            return MixedRows([self._checked(name, part) for part in rows.parts])
        if self._config.offline:
            return scored.checked_groups(rows, name == "train", self._warn)
        if name == "train" and self._config.trains_on_samples and scored.looks_scored(rows[0]):
            self._warn(
                "The data's scored completions are not used, as there are rewards to score new "
                "ones. Remove the rewards to train on them."
            )
        return rows


class TrainingInputs(Inputs):
    def __init__(self, config: Config, started: datetime, warn: Callable[[str], None]) -> None:
        _check_settings(config)
        self.advantage, self.own_loss = checked_functions(
            config.objective, config.trains_on_samples
        )
        super().__init__(config, started, warn)

    def _read(self, started: datetime, held_out_only: bool) -> None:
        super()._read(started, held_out_only)
        config, warn = self._config, self._warn
        if config.uses_vllm:
            own = config.model.has_adapter and config.model.path.active_peft_config
            check_settings(config, self.adapter or own)
        if unread := config.unread_vllm_keys:
            warn(f"vllm.{unread[0]} has no effect with the {config.sampling.engine} engine.")
        self.steps = config.steps or self._steps_in(config.epochs or 1)
        self._require_rewards_used()
        self.curriculum = self._curriculum() if config.data.curriculum else None
        self.prompts = self.prompts_of("train", config.data.shuffle, self.curriculum)
        self.first_prompt = self.prompts.check_first(config.sampling.prompts)
        if (setup := self._openings.setup(first := self.first_prompt)) and setup.kind:
            self.first_prompt = replace(first, place=f"{first.place}, before what `reset` adds")
        has_rows = config.data.train is not None
        self.overlap = Overlap(
            self.held_out if has_rows else [], warn, bool(self.environments.classes)
        )
        self.overlap.check_prompts(self._early_prompts())
        self.text = text_pieces(config.diagnosis, self.tokenizer, self._context, warn)

    @property
    def epoch_rows(self) -> int:
        """The rows in an epoch. With a stream the whole run is one epoch, as in transformers."""
        rows = self.rows["train"]
        return self.steps * self._config.sampling.prompts if rows.is_stream else len(rows)

    @property
    def resolved(self) -> Config:
        """The config, with all that it gives in epochs counted in steps."""
        keys: dict[str, Any] = {"steps": self.steps, "epochs": None}
        for name in ("evaluation", "checkpoint"):
            if epochs := (table := getattr(self._config, name)).every_epochs:
                every = {"every": self._steps_in(epochs), "every_epochs": None}
                keys[name] = table.model_copy(update=every)
        return self._config.model_copy(update=keys)

    def _require_rewards_used(self) -> None:
        if all(chosen := self._rewards.values()):
            for name in self.scorer.weights.keys() - {n for each in chosen for n in each or ()}:
                raise InputError(
                    f"rewards: no source lists {name!r}, so it would score nothing. Add it to a "
                    "source's `rewards`, or remove it."
                )

    def _curriculum(self) -> Curriculum:
        rows, sampling = self.rows["train"], self._config.sampling
        if rows.is_stream:
            raise InputError(
                "data.curriculum: a stream's rows have no numbers to be remembered by. Read it "
                "without `streaming`, or remove the curriculum."
            )
        is_weighted = any(source.config.weight for source in rows.sources)
        most = sampling.most_prompts if sampling.replace_flat else sampling.prompts
        if not is_weighted and self.steps * most <= len(rows):
            self._warn(
                f"data.curriculum has no effect until a prompt comes up again, and this run does "
                f"not get through its {len(rows):,} rows. Raise steps, or set "
                "sampling.replace_flat."
            )
        return Curriculum(rows, data_fingerprint(rows))

    def _early_prompts(self) -> Iterator[Prompt]:
        """The first rows' prompts, formatted but not tokenised, which would take long."""
        rows = self.rows["train"]
        for index in range(min(len(rows), ROWS_CHECKED)):
            row, place = rows[index], rows.place(index)
            with suppress(InputError):  # such a row will be skipped in training
                given = rows.source(index).formatter.format(row, place)[0]
                yield Prompt(row, place, given, given, "", ())

    def _steps_in(self, epochs: float) -> int:
        if self.rows["train"].is_stream:
            raise InputError(
                "data.train: a stream's length is unknown, so it has no epochs. Set steps "
                "(TRL's max_steps) in place of any epochs, and `every` in place of `every_epochs`."
            )
        return math.ceil(round(epochs * len(self.rows["train"]) / self._config.sampling.prompts, 9))


def _gold_options(config: Config) -> list[str]:
    """The tests of `code` are no answer, and a prompt usually shows one."""
    columns = (each.options.get("column") for each in config.rewards if each.use != "code")
    return [column for column in columns if isinstance(column, str)]


def _check_settings(config: Config) -> None:
    """Checks that only training needs. `umbel eval` and `umbel sample` read the same config."""
    if config.model.quantize and not config.lora:
        raise InputError("model.quantize: quantized weights cannot train. Add [lora].")
    if config.model.quantize:
        require_extra("bitsandbytes", "model.quantize")
    if config.data.train is None and config.environments and not config.steps:
        raise InputError("steps: with no data there are no epochs. Set it, or set data.train.")
    has_held_out = config.data.has_held_out
    for key in ("patience", "metric"):
        if getattr(config.evaluation, key) and not has_held_out:
            raise InputError(f"evaluation.{key}: nothing is held out. Set data.eval or eval_share.")
    if config.checkpoint.final == "best" and not (has_held_out and config.checkpoint.keep):
        raise InputError(
            'checkpoint.final: "best" needs data.eval and checkpoints. Set it to "last".'
        )
    for tracker in config.logging.report_to:
        require_extra(tracker, "logging.report_to")
    if config.sampling.lag:
        check_lag(config, launched_processes())
    check_algorithm(config.optimizer)
