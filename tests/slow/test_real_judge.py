"""The judge against `transformers serve`."""

import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import requests

import umbel

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture
def url():
    pytest.importorskip("uvicorn", reason="needs: pip install 'transformers[serving]'")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = Path(sys.executable).with_name("transformers")
    options = f"serve {MODEL} --host 127.0.0.1 --port {port} --dtype float32"
    with subprocess.Popen([program, *options.split()]) as server:
        try:
            for _ in range(300):
                assert server.poll() is None
                with suppress(requests.ConnectionError):
                    requests.get(f"http://127.0.0.1:{port}/health", timeout=60)
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_a_real_server_grades_a_run(url, settings):
    options = {"url": url, "model": MODEL, "rubric": "Is it polite?", "max_tokens": 24}
    entry = {"use": "judge", "options": options | {"concurrency": 2}, "on_error": "skip"}
    (step,) = umbel.train(settings, steps=1, rewards=[entry]).metrics
    print(step)
    assert step["failures/judge"] < 8
    assert 0 <= step["reward"] <= 1
