"""Ask a saved model one thing, in the way it was asked during training."""

from datetime import datetime
from pathlib import Path
from typing import Any

from umbel.config.data import DataConfig
from umbel.config.schema import MemoryConfig, ModelConfig, SamplingConfig
from umbel.data.encoding import Encoder
from umbel.data.prompts import LengthLimit
from umbel.data.wording import Wording
from umbel.groups import Messages, Row
from umbel.model.loading import context_tokens, load_model, load_tokenizer
from umbel.model.policy import Policy
from umbel.paths import choose_path
from umbel.randomness import Stream
from umbel.sampling.engine import Request

_WORDING_KEYS = "prompt", "system", "chat", "chat_template_args"


class Answerer:
    def __init__(self, folder: Path, stored: dict[str, Any], started: datetime) -> None:
        """`stored` is a run's `config.toml`. Its data and rewards need not exist any more."""
        source = ModelConfig.model_validate(stored["model"] | {"path": folder, "tokenizer": folder})
        tokenizer, model = load_tokenizer(source), load_model(source, "auto", "auto")
        worded = {key: value for key, value in stored["data"].items() if key in _WORDING_KEYS}
        self._data = DataConfig(train=[], **worded)
        self._sampling = SamplingConfig(**stored["sampling"])
        self._encoder = Encoder(tokenizer, self._data.chat, self._data.chat_template_args, started)
        self._limit = LengthLimit(context_tokens(model.config), self._sampling.max_tokens, None)
        self._engine = choose_path(
            Policy(model), tokenizer, self._sampling, MemoryConfig(), source.fast_path
        ).engine

    def answer(self, asked: str | Messages | Row, seed: int | None) -> str:
        place = "Run.sample"
        row, template = (
            (asked, self._data.prompt) if isinstance(asked, dict) else ({"prompt": asked}, None)
        )
        worded = Wording(template, self._data.system, list(row)).word(row, place)
        prompt = self._encoder.encode(*worded, row, place)
        self._limit.check(prompt)
        request = Request(prompt, 1, None if seed is None else (seed, Stream.SAMPLE))
        return self._engine.sample([request], self._sampling)[0].completions[0].text
