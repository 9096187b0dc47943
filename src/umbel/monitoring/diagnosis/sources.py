"""Rules for a run on several sources, whose mean can hide that one of them gets worse."""

from umbel.errors import either
from umbel.monitoring.diagnosis.evidence import Evidence, Findings
from umbel.monitoring.listener import Finding
from umbel.monitoring.verdict import headline, source_changes
from umbel.store.logs import Line


def worse_held_out(evidence: Evidence, evaluation: Line) -> Findings:
    measure = headline(evaluation)
    sign = 1 if measure == "reward" else -1
    if sign * (mean := evaluation.get("eval/change") or 0) > 0:
        for name, (moved, text) in source_changes(evaluation).items():
            if sign * moved < 0:
                seen = f"while the mean changed by {mean:+.3g}, its held-out {measure} {text}"
                yield _finding(evidence, name, seen)


def worse_in_training(evidence: Evidence) -> Findings:
    history, data = evidence.history, evidence.config.data
    mean = history.trend("reward")
    if data.has_held_out or data.curriculum or not mean or mean.gain <= 0:
        return
    for name in sorted({group.prompt.source for group in evidence.groups} - {None}, key=str):
        own = history.trend(f"sources/{name}/reward")
        if own and own.gain < 0 and own.is_significant:
            seen = (
                f"while the mean rose from {mean.before:.3g} to {mean.after:.3g}, its training "
                f"reward fell from {own.before:.3g} to {own.after:.3g}."
            )
            yield _finding(evidence, str(name), seen)


def _finding(evidence: Evidence, name: str, seen: str) -> Finding:
    config = evidence.config
    key = next(
        (k for k in config.data.sources("train") if config.data.name_of(k) == name),
        None,
    )
    return evidence.finding(
        "source_worse",
        f"The source {name!r} is getting worse: {seen}",
        "What the other sources teach is crowding it out, or contradicts it.",
        either(
            f"raise {key}.weight" if key else "add such rows to data.train",
            "make the sources' prompts say which kind of answer each wants",
        ),
        name,
    )
