"""Checksums of all that decides what a score means, besides the model."""

import json
import re
import zlib
from collections.abc import Sequence
from typing import Any

from umbel.config import Config
from umbel.environments.loading import Environment, Environments
from umbel.evaluation.definition import definition
from umbel.groups import Prompt
from umbel.rewards.scoring import Scorer
from umbel.system.importing import import_function

# The keys that leave the logged scores as they are. Any other key counts.
_IGNORED_REWARD_KEYS = {"use", "name", "options", "normalize", "workers"}
_IGNORED_SAMPLING_KEYS = {"prompts", "group_size", "engine", "replace_flat", "max_prompts"}
_IGNORED_ENVIRONMENT_KEYS = {"tools", "use", "options", "mcp", "rollout", "threads"}
# Of the objective, only these count, and only offline.
_OFFLINE_LOSS_KEYS = {"direction", "score_temperature", "length_normalize"}
_STEP = re.compile(r"\b(global_step|epoch)\b")


def fingerprints(config: Config, scorer: Scorer, held_out: Sequence[Prompt]) -> dict[str, int]:
    """A checksum for each part. Take them before any reward is called, as it may change itself."""
    data, sampling = config.data, config.sampling
    settings: Any = _changed_keys(sampling, _IGNORED_SAMPLING_KEYS)
    if config.offline:
        loss = config.objective.model_dump(include=_OFFLINE_LOSS_KEYS)
        settings = [loss, sampling.temperature, data.max_sequence_tokens, data.add_eos]
    elif not config.samples:
        settings = ["sft", data.max_sequence_tokens, [prompt.target for prompt in held_out]]
    return {
        "rewards": _checksum(_rewards(config, scorer)),
        "sampling": _checksum(settings),
        "chat": _checksum([data.chat, data.chat_template_args]),
        "held_out": _checksum([[prompt.row, prompt.with_system] for prompt in held_out]),
    }


def environment_fingerprints(
    config: Config, environments: Environments, held_out: Sequence[Prompt]
) -> dict[str, int]:
    """Those of training and of the held-out prompts. A run without episodes has neither."""
    sources = config.data.sources("train") or ["data.train"]
    used = {
        "environment": [environments.of_source(key) for key in sources],
        "held_out_environment": [environments.by_key.get(p.environment or "") for p in held_out],
    }
    return {
        part: _checksum(sorted({_environment(each) for each in set(found) if each}))
        for part, found in used.items()
        if any(found)
    }


def training_fingerprints(config: Config, rows: Any, tokenizer: Any) -> dict[str, int]:
    """The further parts that a run has. `rows` is the fingerprint of its training rows."""
    data = config.data
    templates = [
        [source.prompt or data.prompt, data.system if source.system is None else source.system]
        for source in data.sources("train").values()
    ]
    prompts = [rows, sorted({str(each) for each in templates}), data.last_turn]
    if any(weights := [each.weight for each in data.sources("train").values()]):
        prompts.append(weights)
    if config.supervised:
        prompts.append([each.target or data.target for each in data.sources("train").values()])
    return {"data": _checksum(prompts), "template": _checksum(tokenizer.chat_template)}


def reads_the_step(scorer: Scorer) -> bool:
    """Whether a reward may change as the run goes on, though its fingerprint does not."""
    found = (
        definition(each.function, each.config.options)
        for each in scorer.rewards
        if each.config.weight
    )
    return any("trainer_state" in text and _STEP.search(text) for text in found)


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(_ordered(value), default=_plain).encode())


def _rewards(config: Config, scorer: Scorer) -> Any:
    found = {}
    for reward in scorer.rewards:
        keys = _changed_keys(reward.config, _IGNORED_REWARD_KEYS)
        if reward.config.on_error == "stop":  # then no score comes of a time limit
            keys.pop("timeout_seconds", None)
        found[reward.name] = [keys, definition(reward.function, reward.config.options)]
    data = config.data
    sources = data.sources("train") | data.sources("eval")
    chosen = [[data.name_of(key), each.rewards] for key, each in sources.items() if each.rewards]
    return [found, scorer.main, _changed_keys(config.scoring, {"main"}), *chosen]


def _environment(environment: Environment) -> int:
    config = environment.config
    classes = {
        name: [definition(each.factory, {}), definition(each.kind, {})]
        for name, each in environment.classes.items()
    }
    tools = [
        [tool.schema, name in environment.opaque or definition(tool.call, {})]
        for name, tool in environment.tools.items()
    ]
    rollout = config.rollout and definition(import_function(config.rollout, environment.key), {})
    return _checksum([classes, tools, rollout, _changed_keys(config, _IGNORED_ENVIRONMENT_KEYS)])


def _changed_keys(table: Any, leaving_out: set[str]) -> dict[str, Any]:
    """Defaults are left out, so that a key which a later release adds changes no fingerprint."""
    return table.model_dump(exclude=leaving_out, exclude_defaults=True)


def _ordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _ordered(value[key]) for key in sorted(value, key=str)}
    return [_ordered(each) for each in value] if isinstance(value, list | tuple) else value


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__ if " at 0x" in (text := str(value)) else text
