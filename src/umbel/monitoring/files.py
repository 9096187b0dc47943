"""Write `metrics.jsonl` and `completions.jsonl`."""

from collections.abc import Sequence
from typing import Any

from umbel.folder import COMPLETIONS, METRICS, RunFolder
from umbel.groups import ScoredGroup
from umbel.monitoring.listener import Listener, Record


class Files(Listener):
    def __init__(self, folder: RunFolder, groups_per_step: int | None) -> None:
        self._folder, self._groups_per_step = folder, groups_per_step

    def on_record(self, record: Record) -> None:
        kept = self._groups_per_step if record.split == "train" else None
        pairs = list(zip(record.groups, record.advantages, strict=True))[:kept]
        self._folder.append(COMPLETIONS, [_group_line(record, *pair) for pair in pairs])
        self._folder.append(METRICS, [record.metrics])


def _group_line(record: Record, group: ScoredGroup, advantages: Sequence[float]) -> dict[str, Any]:
    completions = [
        {
            "text": completion.text,
            "score": group.scores[index],
            "rewards": {name: scores[index] for name, scores in group.rewards.items()},
            "advantage": advantages[index],
            "truncated": completion.truncated,
        }
        | (
            {"extra": {n: values[index] for n, values in group.extras.items()}}
            if group.extras
            else {}
        )
        for index, completion in enumerate(group.completions)
    ]
    return {
        "step": record.step,
        "split": record.split,
        "row": group.prompt.row,
        "prompt": group.prompt.with_system,
        "completions": completions,
    }
