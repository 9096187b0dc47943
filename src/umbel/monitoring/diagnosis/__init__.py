"""Read a run's metrics as they come, and say once what is going wrong."""

from collections.abc import Iterable, Sequence

from umbel.config import Config
from umbel.groups import ScoredGroup
from umbel.monitoring.diagnosis import reward_hacking, signal, sources, stability, tools
from umbel.monitoring.diagnosis.evidence import Evidence, Rule
from umbel.monitoring.diagnosis.termination import Termination
from umbel.monitoring.listener import Finding
from umbel.rewards.scoring import Scorer
from umbel.store.logs import Line, is_evaluation

_UPDATE_RULES: tuple[Rule, ...] = (
    stability.kl,
    stability.clipping,
    stability.spike,
    stability.forgetting,
    stability.sampler_gap,
)
_ROLLOUT_RULES: tuple[Rule, ...] = (
    signal.saturated,
    signal.no_signal,
    signal.cut_off,
    signal.overrun,
    stability.collapse,
    reward_hacking.main_reward_not_improving,
    reward_hacking.length,
    reward_hacking.repetition,
    sources.worse_in_training,
    tools.unused,
    tools.failing,
    tools.out_of_turns,
    tools.environment_failing,
)
# These may be raised again after a new baseline.
_SCORE_KINDS = "no_signal", "saturated", "hacking", "source_worse"


class Diagnosis:
    def __init__(self, config: Config, scorer: Scorer, termination: Termination) -> None:
        self._evidence = Evidence(config, scorer.weights, scorer.main, termination)
        self._raised: set[tuple[str, str]] = set()

    def restore(self, lines: Iterable[Line], findings: Iterable[Line], since: int) -> None:
        """What a resumed run logged. Its scores compare from step `since` on."""
        self._evidence.since = since
        for line in lines:
            self._add(line)
        self._raised |= {
            (finding["kind"], finding["subject"])
            for finding in findings
            if finding["step"] >= since or finding["kind"] not in _SCORE_KINDS
        }

    def observe(self, line: Line, groups: Sequence[ScoredGroup]) -> list[Finding]:
        """What this line of the metrics, and its groups, show for the first time."""
        evidence, config = self._evidence, self._evidence.config
        self._add(line)
        evidence.groups = groups
        found: list[Finding] = []
        if not is_evaluation(line):
            rules = (signal.offline_no_signal,) if config.offline else _ROLLOUT_RULES
            rules = () if config.supervised else rules
            found = [finding for rule in rules + _UPDATE_RULES for finding in rule(evidence)]
        elif evidence.whole_run.steps:
            found = list(sources.worse_held_out(evidence, line))
            if config.trains_on_samples:
                found += reward_hacking.held_out_not_improving(evidence, line)
        new = []
        for finding in found:
            key = finding.kind, finding.subject
            if key not in self._raised and finding.kind not in config.diagnosis.ignore:
                self._raised.add(key)
                new.append(finding)
        return new

    def _add(self, line: Line) -> None:
        if not is_evaluation(line):
            self._evidence.whole_run.add(line)
            if line["step"] >= self._evidence.since:
                self._evidence.history.add(line)
