"""Track the best evaluation so far, for the best checkpoint and for early stopping."""

from collections.abc import Iterable

from umbel.config import Config
from umbel.errors import InputError, suggestion
from umbel.store.logs import Line

_NO_MEASURES = "eval/low/", "eval/high/", "eval/fingerprint", "eval/change_since", "step"


class BestMetricTracker:
    """Give it only evaluations that have one baseline."""

    def __init__(self, config: Config, earlier: Iterable[Line] = ()) -> None:
        settings = config.evaluation
        self.metric = settings.metric or ("eval/reward" if config.samples else "eval/loss")
        lower = settings.lower_is_better
        self._sign = -1 if (self.metric == "eval/loss" if lower is None else lower) else 1
        self._patience = settings.patience
        self._best: float | None = None
        self._since_best, self._step = 0, -1
        for line in earlier:
            self.observe(line)

    @property
    def exhausted(self) -> bool:
        return self._patience is not None and self._since_best >= self._patience

    def merit(self, line: Line) -> float | None:
        """The evaluation's metric, signed so that more is better."""
        value = line.get(self.metric)
        return None if value is None else self._sign * value

    def require_metric(self, line: Line) -> None:
        if self.metric not in line:
            known = [key for key in line if not key.startswith(_NO_MEASURES)]
            raise InputError(
                f"evaluation.metric: there is no {self.metric!r}. Choose from "
                f"{', '.join(known)}.{suggestion(self.metric, known)}"
            )

    def observe(self, line: Line) -> None:
        if (merit := self.merit(line)) is not None and line["step"] != self._step:
            self._step = line["step"]
            improved = self._best is None or merit > self._best
            self._best = merit if improved else self._best
            self._since_best = 0 if improved else self._since_best + 1
