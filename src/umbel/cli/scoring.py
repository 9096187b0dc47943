"""`umbel sample`: ask a stored model, and score what it says."""

import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from umbel.commands.evaluate import state_of
from umbel.commands.sample import answering
from umbel.config import Config
from umbel.distributed.replicas import Replicas
from umbel.distributed.world import World
from umbel.errors import InputError
from umbel.monitoring.episodes import episode_line, shown_turns
from umbel.monitoring.metrics import group_line
from umbel.objective.advantages import has_zero_variance
from umbel.rollouts.distributed import DistributedEngine
from umbel.runtime.inputs import Inputs
from umbel.runtime.loaded import loaded
from umbel.sampling.engine import Request
from umbel.store.folder import plain
from umbel.store.targets import Target
from umbel.system.atomic import writing
from umbel.system.randomness import Stream
from umbel.system.terminal import ConsolePrinter, counted

_GROUPS_AT_ONCE = 16


def run_answer(
    target: Target, overrides: Sequence[str], prompt: str, seed: int | None, notes: ConsolePrinter
) -> None:
    with answering(target, target.for_answering(overrides, episodes=True), notes.warn) as answer:
        (completion,) = answer({"prompt": prompt}, seed)
    if transcript := completion.transcript:  # the turns are notes, so that a pipe gets the answer
        turns = shown_turns(episode_line(transcript))
        for turn in turns[:-1] if transcript.ending == "answer" else turns:
            notes.say(f"{turn.speaker}: {turn.text}", "dim")
        if transcript.ending == "max_turns":
            notes.warn(
                f"Stopped after {counted(transcript.turns, 'turn')}: see environment.max_turns."
            )
    ConsolePrinter().say(completion.text)
    if completion.truncated:
        notes.warn(
            f"Cut off after {counted(len(completion.ids), 'token')}: see sampling.max_tokens."
        )


def write_groups(
    target: Target, overrides: Sequence[str], output: Path, most: int | None, notes: ConsolePrinter
) -> None:
    """Each row once, in order. Lines are written as they come, so an interrupt keeps them."""
    config = target.for_scoring(overrides, held_out=False)
    if getattr(config.data.train, "path", None) == []:
        raise InputError("data.train: there are no prompts. Name them with --data FILE.")
    if not config.samples:
        raise InputError("rewards: groups need scores. Add one, as in rewards.0=number.")
    with closing(Inputs(config, target.started, notes.warn)) as inputs:
        _write_groups(target, config, inputs, output, most, notes)


def _write_groups(
    target: Target,
    config: Config,
    inputs: Inputs,
    output: Path,
    most: int | None,
    notes: ConsolePrinter,
) -> None:
    sampling = config.sampling
    prompts, state = inputs.prompts_of("train", shuffle=False), state_of(target, config)
    rows, written, tied = inputs.rows["train"], 0, 0
    if rows.is_stream and not most:
        raise InputError("data.train: a stream may never end. Say how many rows with --limit.")
    total = most if most and rows.is_stream else min(most or len(rows), len(rows))
    prompts.check_first(1)
    with loaded(
        config,
        inputs.tokenizer,
        inputs.adapter,
        notes.warn,
        target.checkpoint,
        images=inputs.images,
    ) as model:
        weights = Replicas(World(notes.warn), model.network, model.policy)
        rollout = inputs.rollout(DistributedEngine(model.engine, weights), weights)
        while taken := prompts.take_distinct(min(_GROUPS_AT_ONCE, total - written)):
            requests = [
                Request(prompt, sampling.group_size, (config.seed, Stream.SAMPLE, number))
                for number, prompt in enumerate(taken, written)
            ]
            groups = rollout.run(requests, sampling, state).groups
            lines = [plain(group_line(group)) for group in groups]
            with writing(output):
                output.parent.mkdir(parents=True, exist_ok=True)
                with output.open("a" if written else "w", encoding="utf-8") as file:
                    file.writelines(json.dumps(line) + "\n" for line in lines)
            written += len(groups)
            tied += sum(has_zero_variance(group.scores) for group in groups)
            notes.say(f"{written:,} of {total:,} groups", "dim")
    skipped = f" {counted(prompts.skipped, 'row')} had to be left out." * bool(prompts.skipped)
    ConsolePrinter().say(
        f"Wrote {counted(written, 'group')} to {output}; {tied:,} have zero variance.{skipped}"
    )
