import gc
import json
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.tiny import CHAT_TEMPLATE, make_model, make_tokenizer
from umbel.config import objective
from umbel.native.library import Library, why_none
from umbel.runtime.fast_path import choosing

# Those that learn from scores. A warm start has tests of its own.
PRESETS = {name: keys for name, keys in objective.PRESETS.items() if name != "sft"}
DATA = Path(__file__).parents[2] / "shared" / "data"


def letter_share(completions, **kwargs):
    """A reward that a tiny model can learn."""
    return [sum(c.islower() for c in text) / max(1, len(text)) for text in completions]


def saved_model(folder, **changes):
    make_model(**changes).save_pretrained(folder)
    make_tokenizer(CHAT_TEMPLATE).save_pretrained(folder)
    return str(folder)


def real_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"the data set {name} is not in ../shared/data")
    return DATA / name


def real_rows(name):
    with real_file(name).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", action="store_true", help="rehearse the GPU tests on a CPU")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Modules that a test writes there are forgotten, as the next test may use the same names."""
    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)
    yield
    sys.path[:] = [each for each in sys.path if not str(each).startswith(str(tmp_path))]
    for name in sys.modules.keys() - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__dict__", {}).get("__file__")):
            del sys.modules[name]


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """Tiny models spend more on waking threads than on arithmetic."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell's background jobs inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def imports_out_of_the_collectors_way():
    """Every run ends with a full collection, which would walk all of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def without_c_kernels(monkeypatch):
    monkeypatch.setenv("UMBEL_KERNELS", "0")


@pytest.fixture(params=["C", "torch"])
def either_kernels(request, monkeypatch):
    """The test runs with the C kernels and without, and fails if it did not."""
    calls, run = [], Library.run
    if request.param == "torch":
        request.getfixturevalue("without_c_kernels")
    elif why := why_none(torch.float32):
        pytest.skip(f"there are no C kernels, as {why}")
    monkeypatch.setattr(Library, "run", lambda *args: calls.append(args[1]) or run(*args))
    chosen, choose = [], choosing._passing
    monkeypatch.setattr(choosing, "_passing", lambda *a: chosen.append(choose(*a)) or chosen[-1])
    yield
    # A trial calls them too, so they must also have been chosen. They take no fp16.
    is_wanted = request.param == "C" and request.node.callspec.params.get("dtype") != torch.float16
    assert bool(calls) == is_wanted
    assert all(plan.c_kernels == is_wanted for plan in chosen)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("model"), initializer_range=0.02)


@pytest.fixture
def settings(model_folder):
    """The keys of a run that takes a fraction of a second."""
    return {
        "model": model_folder,
        "output": "run",
        "steps": 2,
        "device": "cpu",
        "dtype": "float32",
        "data": {"train": [{"prompt": f"say {n}", "answer": str(n)} for n in range(8)]},
        "rewards": [letter_share],
        "sampling": {"prompts": 2, "group_size": 4, "max_tokens": 8},
        "optimizer": {"learning_rate": 1e-2},
    }


@pytest.fixture(scope="session")
def long_model_folder(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("long-model"), max_position_embeddings=8192)
