"""What the report shows of a run. Its size is bounded, however long the run is."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from umbel.config import Config
from umbel.config.differences import flattened, format_value
from umbel.monitoring.episodes import ShownTurn, ending_note, shown_turns
from umbel.monitoring.metrics import mean_score
from umbel.monitoring.report.comparison import comparisons, held_out_lines
from umbel.monitoring.report.curves import curves, held_out_scale, score_curves
from umbel.monitoring.thumbnails import embedded
from umbel.monitoring.verdict import Verdict, measures, reward_changes, verdict
from umbel.store.baselines import best_value, comparable, is_score, stages_of, training_stage
from umbel.store.checkpoints import Checkpoints
from umbel.store.folder import COMPLETIONS, FINDINGS, METRICS, UNSOLVED, read_about, read_settings
from umbel.store.logs import Line, is_evaluation, lines_of_step, read_lines, total_seconds
from umbel.system.terminal import printable

_STEPS, _GROUPS_A_STEP, _COMPLETIONS_A_GROUP, _HELD_OUT_PROMPTS = 40, 4, 16, 64
_UNSOLVED_PROMPTS = 50
_CHARACTERS = 3000  # of one text
_TURNS, _EPISODE_CHARACTERS = 40, 6000


def compared_contents(paths: Sequence[Path]) -> tuple[list[dict[str, Any]], list[Line]]:
    """Each run's contents, under a name of its own, and how the later ones compare to the first."""
    runs = [run_contents(path) for path in paths]
    names = [run["name"] for run in runs]
    for number, run in enumerate(runs, 1):
        run["name"] += f" ({number})" if names.count(run["name"]) > 1 else ""
    # A run of an earlier release lacks the newer keys. Their defaults are no difference.
    for key, default in _defaults():
        if {run["settings"].get(key) for run in runs} == {None, default}:
            for run in runs:
                run["settings"][key] = default
    return runs, comparisons(paths, [run["name"] for run in runs])


def run_contents(path: Path) -> dict[str, Any]:
    about, settings = read_about(path), read_settings(path)
    lines = list(read_lines(path / METRICS))
    steps = [line for line in lines if not is_evaluation(line)]
    evaluations, stages = comparable(lines), stages_of(about)
    ends = evaluations[:1] + evaluations[1:][-1:]
    last_step = steps[-1]["step"] if steps else 0
    stage = training_stage(stages, last_step)
    found = verdict(lines, stage["step"])
    if about.get("reads_the_step"):
        caveat = "A reward reads the step, so any change may be its own and not the model's."
        found = Verdict("unclear", f"{found.text} {caveat}")
    contents = {
        "name": printable(settings.get("logging", {}).get("name") or path.resolve().name),
        "model": printable(settings["model"]["path"]),
        "status": about.get("status"),
        "path": about.get("path"),
        "step": last_step,
        "steps": settings.get("steps"),
        "seconds": total_seconds(lines),
        "offline": not settings.get("rewards") and not _has_environment(settings),
        "supervised": settings.get("objective", {}).get("algorithm") == "sft",
        "verdict": found._asdict(),
        "details": [*map(printable, reward_changes(ends[-1]) if ends else ()), *_best(path, lines)],
        "stage": [each for each in stages if each["step"] <= max(last_step, 1)][-1],
        "diagnosed": "diagnosis" in settings,
        "findings": list(read_lines(path / FINDINGS)),
        "curves": {key: curve for key, curve in curves(steps).items() if not is_score(key)},
        "scores": score_curves(lines, stages, settings),
        "evaluations": [
            {
                "step": line["step"],
                "measures": measures(line),
                "scale": held_out_scale(line, settings),
                "groups": [*map(_group, held_out_lines(path, line, lines, _HELD_OUT_PROMPTS))],
            }
            for line in ends
        ],
        "groups": [
            group
            for line in _spread_out(steps, _STEPS)
            for group in _training_groups(path, line["step"])
        ],
        "unsolved": _unsolved(path),
        "settings": {key: printable(format_value(value)) for key, value in flattened(settings)},
    }
    shown = json.dumps([contents["evaluations"], contents["groups"]], ensure_ascii=False)
    return contents | {"thumbnails": embedded(path, shown)}


def _defaults() -> Iterator[tuple[str, str]]:
    for table, field in Config.model_fields.items():
        for name, own in getattr(field.annotation, "model_fields", {}).items():
            if isinstance(own.default, bool | int | float | str):
                yield f"{table}.{name}", format_value(own.default)


def _best(path: Path, lines: Sequence[Line]) -> list[str]:
    if not (best := Checkpoints(path).best()):
        return []
    value, caveat = best_value(best, lines)
    where = f"{best.path.parent.name}/{best.path.name}"
    text = f"The best checkpoint is {where}, with {best.state['metric']} {value:.3f}. {caveat}"
    return [printable(text.strip())]


def _unsolved(path: Path) -> Line:
    lines = read_lines(path / UNSOLVED)
    rows = [
        [
            _text(line["place"]),
            line["groups"],
            _text("\n".join(f"{name}: {value}" for name, value in line["row"].items()), 1000),
            _text(line["answer"]),
        ]
        for line in islice(lines, _UNSOLVED_PROMPTS)
    ]
    return {"rows": rows, "count": len(rows) + sum(1 for _ in lines)}


def _spread_out(lines: Sequence[Line], count: int) -> Sequence[Line]:
    if len(lines) <= count:
        return lines
    return [lines[round(n * (len(lines) - 1) / (count - 1))] for n in range(count)]


def _training_groups(path: Path, step: int) -> list[Line]:
    lines = (line for line in lines_of_step(path / COMPLETIONS, step) if line["split"] == "train")
    return [_group(line) for line in islice(lines, _GROUPS_A_STEP)]


def _group(line: Line) -> Line:
    prompt, greedy = line["prompt"], line.get("greedy")
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{turn['role']}: {turn.get('content')}" for turn in prompt)
    keys = "score", "rewards", "advantage", "truncated"
    return {
        "step": line["step"],
        "prompt": _text(prompt),
        "size": len(line["completions"]),
        "mean": mean_score(each["score"] for each in line["completions"]),
        "greedy": greedy
        and {"text": _text(greedy["text"]), "score": greedy["score"]} | _episode(greedy),
        "completions": [
            {"text": _text(each["text"])} | {key: each[key] for key in keys} | _episode(each)
            for each in line["completions"][:_COMPLETIONS_A_GROUP]
        ],
    }


def _episode(completion: Line) -> Line:
    if not (episode := completion.get("episode")):
        return {}
    turns = shown_turns(episode)
    if (over := len(turns) - _TURNS) > 1:
        gap = ShownTurn("environment", "", f"[{over:,} more turns are in {COMPLETIONS}]")
        turns[_TURNS // 2 : -_TURNS // 2] = [gap]
    most = _CHARACTERS  # for each turn. Short ones leave their share to the long ones
    while sum(min(len(turn.text), most) for turn in turns) > _EPISODE_CHARACTERS:
        most = most * 9 // 10
    shown = [[turn.kind, _text(turn.speaker, 100), _text(turn.text, most)] for turn in turns]
    return {"turns": shown, "ending": ending_note(episode)}


def _has_environment(settings: Line) -> bool:
    given = [settings.get("data", {}).get(split) for split in ("train", "eval")]
    sources = [each for one in given for each in (one if isinstance(one, list) else [one])]
    return any(isinstance(table, dict) and "environment" in table for table in (settings, *sources))


def _text(text: str, most: int = _CHARACTERS) -> str:
    if (over := len(text) - most) > 0:
        half = most // 2
        text = f"{text[:half]}\n[{over:,} more characters are in {COMPLETIONS}]\n{text[-half:]}"
    return printable(text)
