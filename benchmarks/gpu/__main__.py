"""Run the GPU tests, a learning run and the benchmark, and write report.json and profile.txt."""

# This process imports no torch, so it holds nothing of the GPU, and runs before the wheels are in.

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu.figures import figures
from benchmarks.gpu.schedule import SCHEDULE, STAGES, is_required
from benchmarks.gpu.wheels import ROOT, install_missing
from benchmarks.setups import TRL_ENVIRONMENT

_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "TOKENIZERS_PARALLELISM": "false"}
_FEWEST_SECONDS = 15  # with less left, no stage could get past its imports
_MOST_SHARE = 1 / 3  # of the time for one stage, so that one that hangs does not take all
_LOG_LINES = 60


class Check:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._scratch, self._start = options, scratch, time.monotonic()
        self.stages: dict[str, dict[str, Any]] = {}
        install_missing(scratch / "packages")
        paths = ROOT, ROOT / "src", scratch / "packages", os.environ.get("PYTHONPATH")
        self._environment = os.environ | _OFFLINE
        self._environment.pop("PYTHONDONTWRITEBYTECODE", None)  # each stage would compile torch
        self._environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))

    def run_together(self, names: list[str]) -> None:
        if self._seconds_left() < _FEWEST_SECONDS:
            for name in names:
                self._record(name, {"status": "out of time"})
            return
        running = {name: self._launch(name) for name in names}
        end = time.monotonic() + min(self._seconds_left(), _MOST_SHARE * 60 * self._options.minutes)
        try:
            for name, process in running.items():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, end - time.monotonic()))
                self._record(name, self._outcome(name, process.returncode))
        finally:
            for process in running.values():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _launch(self, name: str) -> subprocess.Popen[bytes]:
        arguments = (
            name,
            self._scratch,
            self._options.output,
            *["rehearse"] * self._options.rehearse,
        )
        with (self._scratch / f"{name}.log").open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.gpu.stages", *arguments],
                env=self._environment | (TRL_ENVIRONMENT if name.startswith("trl") else {}),
                cwd=ROOT,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _outcome(self, name: str, code: int | None) -> dict[str, Any]:
        if code == 0:
            return {"status": "ok"} | json.loads((self._scratch / f"{name}.json").read_text())
        log = (self._scratch / f"{name}.log").read_text(errors="replace")
        (self._options.output / f"{name}.log").write_text(log)
        status = "out of time" if code is None else "failed"
        return {"status": status, "log": log.splitlines()[-_LOG_LINES:]}

    def _record(self, name: str, outcome: dict[str, Any]) -> None:
        seconds = round(time.monotonic() - self._start)
        self.stages[name] = outcome | {"ended_at_seconds": seconds}
        print(f"{seconds:>4} s  {name:<28}{outcome['status']}", flush=True)
        report = {"rehearsal": self._options.rehearse, "figures": figures(self.stages)}
        text = json.dumps(report | {"stages": self.stages}, indent=2)
        (self._options.output / "report.json").write_text(text + "\n")

    def _seconds_left(self) -> float:
        return self._start + 60 * self._options.minutes - time.monotonic()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--output", type=lambda path: Path(path).resolve(), default="runs/gpu-check"
    )
    parser.add_argument(
        "--minutes", type=float, help="after which it stops: 7.8, or 20 to rehearse"
    )
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, metavar="STAGE")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with a tiny model")
    options = parser.parse_args()
    options.minutes = options.minutes or (20 if options.rehearse else 7.8)
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options, Path(scratch))
        for names in SCHEDULE:
            check.run_together([name for name in names if name in {"set-up", *options.only}])
            if (set_up := check.stages["set-up"])["status"] != "ok":
                sys.exit("\n".join(set_up.get("log", ["There was no time to set up."])))
    print(json.dumps(figures(check.stages), indent=2))
    print(f"The report and the profile are in {options.output}")
    lacking = [n for n, each in check.stages.items() if each["status"] != "ok" and is_required(n)]
    if lacking:
        sys.exit(f'Not passed: {", ".join(lacking)}. To repeat some: ARGS="--only {lacking[0]}"')


if __name__ == "__main__":
    main()
