"""Sample from a stored model, with prompts formatted as they were in training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from umbel.config import Config
from umbel.config.schema import ScoringConfig
from umbel.data.encoding import Encoder
from umbel.data.formatting import PromptFormatter, empty_prompt
from umbel.data.prompts import LengthLimit
from umbel.distributed.replicas import Replicas
from umbel.distributed.world import World
from umbel.environments.loading import Environments
from umbel.errors import InputError
from umbel.groups import Completion, Group, Messages, Prompt, Row
from umbel.model.loading import context_tokens, load_architecture
from umbel.rewards.arguments import TrainerState
from umbel.rewards.scoring import Scorer
from umbel.rollouts.choosing import make_rollout
from umbel.rollouts.distributed import DistributedEngine
from umbel.rollouts.openings import Openings
from umbel.rollouts.rollout import RolloutParts
from umbel.runtime.loaded import adapter_for, images_for, loaded, tokenizer_for
from umbel.sampling.engine import Request
from umbel.store.targets import Target
from umbel.system.randomness import Stream

# From prompts, each under the name of its place, and a seed. Without one, decoding is greedy.
Answer = Callable[[Mapping[str, str | Messages | Row], int | None], list[Completion]]


@contextmanager
def answering(target: Target, config: Config, warn: Callable[[str], None]) -> Iterator[Answer]:
    tokenizer, data = tokenizer_for(config), config.data
    images, variables = images_for(config, load_architecture(config.model)), data.chat_template_args
    encoder = Encoder(tokenizer, data.chat, variables, target.started, warn, images)
    adapter = adapter_for(config, warn)
    with (
        closing(Environments(config, warn)) as environments,
        loaded(config, tokenizer, adapter, warn, target.checkpoint, images=images) as model,
    ):
        environments.images = images
        context = context_tokens(model.network.model.config)
        weights = Replicas(World(warn), model.network, model.policy)
        engine = DistributedEngine(model.engine, weights)
        scorer = Scorer([], ScoringConfig(), warn, lambda: tokenizer, environments.for_scoring)
        openings = Openings(environments, encoder, context)
        rollout = make_rollout(RolloutParts.of(engine, weights, scorer, tokenizer), openings)

        def answer(asked: Mapping[str, Any], seed: int | None) -> list[Completion]:
            by_room: dict[int, dict[str, Request]] = {}
            for number, (place, given) in enumerate(asked.items()):
                prompt = _prompt(given, place, config, encoder)
                prompt = openings.prepare(prompt, environments.by_key.get("environment"))
                LengthLimit(context, 1, None).check(prompt)
                most = config.sampling.max_tokens
                room = min(most, context - len(prompt.ids)) if context else most
                key = None if seed is None else (seed, Stream.SAMPLE, *[number] * bool(number))
                by_room.setdefault(room, {})[place] = Request(prompt, 1, key)
            found: dict[str, Group] = {}
            for room, requests in by_room.items():
                settings = config.sampling.model_copy(update={"max_tokens": room})
                batch = rollout.run([*requests.values()], settings, TrainerState(0, 1, 0.0))
                if batch.metrics.get("environment_failures"):
                    raise InputError(
                        "environment: it failed, so there is no answer. See the warning."
                    )
                found |= dict(zip(requests, batch.groups, strict=True))
            return [found[place].completions[0] for place in asked]

        yield answer


def _prompt(asked: Any, place: str, config: Config, encoder: Encoder) -> Prompt:
    data, is_row = config.data, isinstance(asked, dict)
    row, template = (asked, data.prompt) if is_row else ({"prompt": asked}, None)
    last_turn = data.last_turn if is_row else "prompt"
    empty = empty_prompt(data, config.environment)
    formatter = PromptFormatter(template, data.system, list(row), last_turn, empty=empty)
    return encoder.encode_row(formatter, row, place)
