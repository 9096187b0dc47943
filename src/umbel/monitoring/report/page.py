"""Put runs' contents, the chart library and our script into one file that needs nothing else."""

import base64
import hashlib
import html
import json
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from umbel.monitoring.report.comparison import CAVEAT, rows_of
from umbel.monitoring.report.contents import compared_contents
from umbel.store.baselines import HELD_OUT, TRAINING, differing

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline';
    script-src 'sha256-{digest}'">
<title>{title} · umbel</title>
<style>{style}</style>
<main data-notice="{notice}"><noscript>{verdicts} {notice}</noscript></main>
<script id="runs" type="application/json">{runs}</script>
<script id="paired" type="application/json">{paired}</script>
<script>{script}</script>
</html>
"""


def page(paths: Sequence[Path]) -> str:
    return page_of(*compared_contents(paths))


def page_of(runs: Sequence[dict[str, Any]], compared: Sequence[dict[str, Any]] = ()) -> str:
    paired = [{"text": each["text"], "rows": rows_of(each), "caveat": CAVEAT} for each in compared]
    notice = comparison_notice(runs)
    licence = f"/* uPlot\n{_asset('uplot/LICENSE')}*/\n"
    script = licence + _asset("uplot/uPlot.iife.min.js") + _asset("report.js")
    return _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=html.escape(" and ".join(run["name"] for run in runs)),
        style=_asset("uplot/uPlot.min.css") + _asset("report.css"),
        verdicts=html.escape(" ".join(run["verdict"]["text"] for run in runs)),
        notice=html.escape(notice),
        runs=_embedded(runs),
        paired=_embedded(paired),
        script=script,
    )


def comparison_notice(runs: Sequence[dict[str, Any]]) -> str:
    """Why several runs' scores do not compare. Empty if they do."""
    stages = [run["stage"] for run in runs]
    if len(runs) > 1 and not all("rewards" in stage for stage in stages):
        return (
            "A run here is older than fingerprints, so nothing shows that these runs had the same "
            "rewards and rows. To compare them, run umbel eval on each with the same --config."
        )
    # A run that holds nothing out has no held-out scores to be compared.
    evaluated = [run["stage"] for run in runs if run["evaluations"]]
    causes = {"training": differing(stages, TRAINING), "held-out": differing(evaluated, HELD_OUT)}
    if not (scores := " and ".join(name for name, cause in causes.items() if cause)):
        return ""
    names = [*TRAINING, *["held_out"] * bool(differing(evaluated, ["held_out"]))]
    return (
        f"These runs differ in {differing(stages, names)}, so their {scores} scores do not "
        "compare, and are shown apart."
    )


def summary(runs: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str | None]]:
    """The top of the page for a terminal: lines, each with its style."""
    for run in runs:
        yield f"{run['name']}: {run['verdict']['text']}", "bold"
        yield from ((f"  {detail}", None) for detail in run["details"])
        for finding in run["findings"]:
            yield "- Step {step}: {seen} {cause} {fix}".format(**finding), "yellow"
    if notice := comparison_notice(runs):
        yield notice, "yellow"


def _embedded(value: Any) -> str:
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")  # no `</script>`


def _asset(name: str) -> str:
    return (files("umbel.monitoring.report") / name).read_text(encoding="utf-8")
