"""Supply what this Python lacks from wheels/, and leave its own environment as it is."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
_WHEELS = ROOT / "wheels"


def install_missing(target: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], "trl", "pytest", "pytest-xdist"]
    wanted += ["bitsandbytes"] * any(_WHEELS.glob("bitsandbytes-*"))
    report = _pip_install("--dry-run", "--report", "-", "--find-links", _WHEELS, *wanted)
    if missing := [each["download_info"]["url"] for each in json.loads(report)["install"]]:
        _pip_install("--no-deps", "--target", target, *missing)


def _pip_install(*arguments: str | Path) -> str:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        version = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"{done.stderr}This Python lacks a package that wheels/ does not hold. Install it, or "
            f"where there is a network run: make gpu-wheels GPU_PYTHON={version}"
        )
    return done.stdout
