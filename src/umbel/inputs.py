"""Read and check everything that can be checked before the model's weights load."""

import math
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any

from umbel.config import Config
from umbel.data.chat_templates import with_chat_template
from umbel.data.encoding import Encoder
from umbel.data.prompts import LengthLimit, Prompts
from umbel.data.splits import load_splits
from umbel.data.wording import Wording
from umbel.groups import Prompt
from umbel.model.loading import (
    context_tokens,
    load_architecture,
    load_named_tokenizer,
    load_tokenizer,
    require_same_vocabulary,
)
from umbel.rewards.scoring import Scorer


class Inputs:
    def __init__(self, config: Config, started: datetime, warn: Callable[[str], None]) -> None:
        self._config, data = config, config.data
        self.scorer = Scorer(config.rewards, config.scoring.combine, warn)
        splits = load_splits(data, config.seed, self.scorer.columns, lambda: self.tokenizer, warn)
        wordings = {}
        for name, rows in splits.items():
            wordings[name] = Wording(data.prompt, data.system, rows.columns)
            wordings[name].check(rows)
            self.scorer.check(rows)

        architecture = load_architecture(config.model)
        require_same_vocabulary(architecture, self.tokenizer)
        context = context_tokens(architecture)
        limit = LengthLimit(context, config.sampling.max_tokens, data.max_prompt_tokens)
        encoder = Encoder(self.tokenizer, data.chat, data.chat_template_args, started)

        def prompts(name: str, shuffle: bool) -> Prompts:
            seed = config.seed if shuffle else None
            return Prompts(splits[name], wordings[name], encoder, limit, seed, warn)

        self.rows = len(splits["train"])
        self.steps = config.steps or math.ceil(
            round((config.epochs or 1) * self.rows / config.sampling.prompts, 9)
        )
        self.prompts = prompts("train", data.shuffle)
        self.prompts.check_first(config.sampling.prompts)
        self.held_out: list[Prompt] = []
        if "eval" in splits:
            most = config.evaluation.max_prompts
            self.held_out = prompts("eval", len(splits["eval"]) > most).take_distinct(most)

    @cached_property
    def tokenizer(self) -> Any:
        return with_chat_template(
            load_tokenizer(self._config.model),
            self._config.data.chat_template,
            lambda name: load_named_tokenizer(name, "data.chat_template"),
        )
