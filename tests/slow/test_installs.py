"""umbel works when it is installed as users install it, away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run(*line):
    return subprocess.check_output(list(map(str, line)), text=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_after_an_install(origin):
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (source,) = Path("dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", source)
    assert "Held-out exact match" in run(
        "env/bin/umbel", "demo", "steps=1", "evaluation.max_prompts=4"
    )
    assert "custom_rewards.py" in run("env/bin/umbel", "init", "custom")
