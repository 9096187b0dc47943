"""What the report shows of a run. Its size is bounded, however long the run is."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from umbel.config.differences import flattened, shown
from umbel.folder import COMPLETIONS, FINDINGS, METRICS, read_about, read_settings
from umbel.logs import Line, is_evaluation, lines_of_step, read_lines, total_seconds
from umbel.monitoring.verdict import measures, verdict
from umbel.terminal import printable

_POINTS = 500  # in a curve
_STEPS, _GROUPS_A_STEP, _COMPLETIONS_A_GROUP, _HELD_OUT_PROMPTS = 40, 4, 16, 64
_CHARACTERS = 3000  # of one text


def run_contents(path: Path) -> dict[str, Any]:
    about, settings = read_about(path), read_settings(path)
    lines = list(read_lines(path / METRICS))
    steps = [line for line in lines if not is_evaluation(line)]
    evaluations = [line for line in lines if is_evaluation(line)]
    ends = evaluations[:1] + evaluations[1:][-1:]
    return {
        "name": printable(settings.get("logging", {}).get("name") or path.resolve().name),
        "model": printable(settings["model"]["path"]),
        "status": about.get("status"),
        "path": about.get("path"),
        "step": steps[-1]["step"] if steps else 0,
        "steps": settings.get("steps"),
        "seconds": total_seconds(lines),
        "offline": not settings.get("rewards"),
        "verdict": verdict(lines)._asdict(),
        "diagnosed": "diagnosis" in settings,
        "findings": list(read_lines(path / FINDINGS)),
        "curves": _curves(steps) | _curves(evaluations),
        "evaluations": [
            {"step": line["step"], "measures": measures(line)}
            | {"groups": _groups(path, line["step"], "eval", _HELD_OUT_PROMPTS)}
            for line in ends
        ],
        "groups": [
            group
            for line in _spread_out(steps, _STEPS)
            for group in _groups(path, line["step"], "train", _GROUPS_A_STEP)
        ],
        "settings": {key: printable(shown(value)) for key, value in flattened(settings)},
    }


def _curves(lines: Sequence[Line]) -> dict[str, list[list[float]]]:
    """By key, the steps and the values. Neighbours are averaged, but a spike stays a spike."""
    curves = {}
    for key in dict.fromkeys(key for line in lines for key in line if key != "step"):
        points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
        size, merge = max(1, -(-len(points) // _POINTS)), max if key == "grad_norm" else fmean
        runs = [points[start : start + size] for start in range(0, len(points), size)]
        values = [float(f"{merge([value for _, value in run]):.5g}") for run in runs]
        if values:
            curves[key] = [[run[-1][0] for run in runs], values]
    return curves


def _spread_out(lines: Sequence[Line], count: int) -> Sequence[Line]:
    if len(lines) <= count:
        return lines
    return [lines[round(n * (len(lines) - 1) / (count - 1))] for n in range(count)]


def _groups(path: Path, step: int, split: str, count: int) -> list[Line]:
    lines = (line for line in lines_of_step(path / COMPLETIONS, step) if line["split"] == split)
    return [_group(line) for line in islice(lines, count)]


def _group(line: Line) -> Line:
    prompt, greedy = line["prompt"], line.get("greedy")
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{turn['role']}: {turn.get('content')}" for turn in prompt)
    keys = "score", "rewards", "advantage", "truncated"
    scores = [each["score"] for each in line["completions"] if each["score"] is not None]
    return {
        "step": line["step"],
        "prompt": _text(prompt),
        "size": len(line["completions"]),
        "mean": fmean(scores) if scores else None,
        "greedy": greedy and greedy | {"text": _text(greedy["text"])},
        "completions": [
            {"text": _text(each["text"])} | {key: each[key] for key in keys}
            for each in line["completions"][:_COMPLETIONS_A_GROUP]
        ],
    }


def _text(text: str) -> str:
    if (over := len(text) - _CHARACTERS) > 0:
        half = _CHARACTERS // 2
        text = f"{text[:half]}\n[{over:,} more characters are in {COMPLETIONS}]\n{text[-half:]}"
    return printable(text)
