"""Call a function in a process of its own, so that it meets no other run's memory or imports."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchmarks.setups import TRL_ENVIRONMENT, VLLM_ENVIRONMENT

_ENVIRONMENTS = {"trl": TRL_ENVIRONMENT, "vllm": VLLM_ENVIRONMENT}


def in_fresh_process(function: Callable[..., Any], *arguments: Any, peer: str = "umbel") -> Any:
    """Arguments and result travel as JSON. `peer` chooses the environment variables."""
    name = f"{sys.modules[function.__module__].__spec__.name}:{function.__name__}"
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        done = subprocess.run(
            [sys.executable, "-m", __name__, name, json.dumps(arguments), result],
            env=os.environ | _ENVIRONMENTS.get(peer, {}),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{name} failed for {peer}:\n{done.stdout}{done.stderr}")
        return json.loads(result.read_text())


if __name__ == "__main__":
    name, arguments, result = sys.argv[1:]
    Path(result).write_text(json.dumps(resolve_name(name)(*json.loads(arguments))))
