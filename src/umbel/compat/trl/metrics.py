"""umbel's metrics under TRL's names, and those that only TRL logs."""

import math
from collections.abc import Sequence
from statistics import fmean

from umbel.groups import ScoredGroup
from umbel.monitoring.listener import Record
from umbel.monitoring.metrics import by_source, group_metrics
from umbel.objective.advantages import scored, spread
from umbel.store.logs import Line
from umbel.system.terminal import ConsolePrinter

FINGERPRINT = "eval/fingerprint"  # scores compare only while it stays the same
_NO_METRICS = "step", FINGERPRINT
_TRL_NAMES = {
    "flat_groups": "frac_reward_zero_std",
    "length": "completions/mean_length",
    "truncated": "completions/clipped_ratio",
    "clip_ratio": "clip_ratio/region_mean",
    "seconds": "step_time",
    "tool_calls": "tools/call_frequency",
}


def trl_metrics(lines: Sequence[Line]) -> dict[str, float]:
    """The means of some lines of `metrics.jsonl`, under TRL's names."""
    found = {}
    lines = [line | _failure_share(line) for line in lines]
    for key in dict.fromkeys(key for line in lines for key in line if key not in _NO_METRICS):
        name = key.removeprefix("eval/")
        name = f"{name}/mean" if name.startswith("rewards/") else name
        name = _TRL_NAMES.get(name) or name.removeprefix("logged/")
        if values := [line[key] for line in lines if line.get(key) is not None]:
            found["eval_" * key.startswith("eval/") + name] = fmean(values)
    return found


def with_details(record: Record) -> Line:
    """The record's metrics, with those that TRL logs and `metrics.jsonl` does not keep."""
    details = _details(record.groups)
    if record.split == "eval":  # TRL puts an evaluation set's name before each of its metrics
        for source, groups in by_source(record.groups).items():
            own = {k: v for k, v in group_metrics(groups).items() if not k.startswith("sources/")}
            named = trl_metrics([own]) | _details(groups)
            details |= {f"{source}_{name}": value for name, value in named.items()}
    prefix = "eval/" * (record.split == "eval")
    return {f"{prefix}logged/{name}": value for name, value in details.items()} | record.metrics


def _details(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    completions = [each for group in groups for each in group.completions]
    sampled = [len(each.sampled_ids) for each in completions]
    ended = [len(each.sampled_ids) for each in completions if not each.truncated] or [0]
    details: dict[str, float] = {}
    for kind, lengths in (("", sampled), ("terminated_", ended)):
        details[f"completions/min_{kind}length"] = min(lengths, default=0)
        details[f"completions/max_{kind}length"] = max(lengths, default=0)
    details["completions/mean_terminated_length"] = fmean(ended)
    for name in groups[0].rewards if groups else ():
        if scores := scored([score for group in groups for score in group.rewards[name]]):
            details[f"rewards/{name}/std"] = spread(scores)
    return details


def _failure_share(line: Line) -> Line:
    """TRL counts failures per call, and umbel per episode."""
    prefix = "eval/" * ("eval/tool_calls" in line)
    calls, failures = line.get(f"{prefix}tool_calls"), line.get(f"{prefix}tool_failures")
    if calls is None or failures is None:
        return {}
    return {f"{prefix}tools/failure_frequency": calls and failures / calls}


class EvalMetrics(dict[str, float]):
    """Scripts print the loss of an evaluation, often after hours of training."""

    def __missing__(self, key: str) -> float:
        if not key.endswith("_loss"):
            raise KeyError(key)
        ConsolePrinter().warn(
            f"{key} is NaN: umbel scores held-out rows by reward, and computes no loss."
        )
        return math.nan
