"""Weights that reach vLLM without the disk, against stand-ins. `tests/real_vllm` has vLLM's own."""

import sys
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import umbel
from tests import cuda_stand_ins, fake_vllm
from tests.fake_vllm import FakeVllm
from tests.test_distributed import torchrun, usual
from tests.test_resume import final
from tests.test_vllm import served, steps
from tests.tiny import make_model
from umbel.config import load_config
from umbel.distributed.replicas import Replicas
from umbel.distributed.world import World
from umbel.model import saving
from umbel.model.network import Network
from umbel.sampling.vllm.choosing import may_transfer
from umbel.sampling.vllm.publishing import Publisher


@pytest.fixture
def transferring(monkeypatch):
    fake_vllm.install("site")
    monkeypatch.syspath_prepend(Path("site").absolute())
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    monkeypatch.setattr(saving, "PIECE_BYTES", 1)
    cuda_stand_ins.in_trainer(monkeypatch)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


class NoFolder(umbel.Listener):
    def on_record(self, record):
        assert not list(Path("run").glob(".umbel-*"))


def assert_same(run, other):
    found, expected = ([line["sampler_gap"] for line in steps(each)] for each in (run, other))
    assert found == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(final(run), final(other), rtol=0, atol=1e-4)


@pytest.mark.usefixtures("transferring")
@pytest.mark.parametrize("lag", [0, 1])
def test_a_server_that_restarts_at_any_time_samples_as_it_does_from_the_disk(settings, lag):
    class Restart(umbel.Listener):
        def on_record(self, record):
            server.restart()  # between two rounds, unnoticed
            server.drops, server.spares = int(record.step == 2), 1  # and after the next probe

    with FakeVllm(settings["model"], "nccl") as server:
        keys = served(settings, server) | {"steps": 4}
        keys["sampling"]["lag"] = lag
        disk = umbel.train(keys, output="disk", vllm={"transfer": False})
        assert "/start_weight_update" not in dict(server.calls)
        server.calls.clear()  # it now holds trained weights, and the trial must allow for that
        run = umbel.train(keys, listeners=[Restart(), NoFolder()])
    assert "/collective_rpc" not in dict(server.calls) and not server.drops
    assert server.calls[-1][0] == "/shutdown_weight_transfer_engine"
    assert_same(run, disk)


@pytest.mark.usefixtures("transferring")
def test_in_process_it_samples_as_it_does_from_the_disk(settings):
    keys = settings | {"sampling": settings["sampling"] | {"engine": "vllm", "max_tokens": 4}}
    with FakeVllm(settings["model"]) as server:
        disk = umbel.train(served(settings, server), output="disk", vllm={"transfer": False})
    assert_same(umbel.train(keys, listeners=[NoFolder()]), disk)


@pytest.mark.usefixtures("transferring")
@pytest.mark.parametrize(
    ("faults", "said"),
    [
        ((), "started without --weight-transfer-config"),
        (("nccl", "skips the norm"), "does not reach its model.norm.weight"),
        (("nccl", "garbles"), "Two transfers of the same weights left its"),
        (("nccl", "cannot join"), "NCCL failed: Duplicate GPU"),
    ],
)
def test_a_transfer_that_fails_its_trial_gives_way_to_the_disk(settings, capsys, faults, said):
    with FakeVllm(settings["model"], *faults) as server:
        run = umbel.train(served(settings, server))
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.count("which is slower") == 1 and said in printed
    assert max(line["sampler_gap"] for line in steps(run)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm", "vllm-server"])
def test_shards_are_gathered_for_it(model_folder, engine):
    fake_vllm.install(".")
    Path("script.py").write_text(
        f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n"
        "import pytest, umbel\n"
        "from tests import cuda_stand_ins\n"
        "cuda_stand_ins.in_trainer(pytest.MonkeyPatch())\n"
        "umbel.train('c.toml')\n"
    )
    with FakeVllm(model_folder, "nccl") as server:
        keys = served(usual(model_folder), server) | {"distributed": {"strategy": "fsdp"}}
        if engine == "vllm":
            keys |= {"sampling": keys["sampling"] | {"engine": engine}, "vllm": {}}
        Path("c.toml").write_text(tomli_w.dumps(keys | {"output": "run"}))
        printed = (process := torchrun(2, "script.py")).communicate(timeout=300)[0]
    assert process.returncode == 0 and "which is slower" not in printed, printed
    assert "/collective_rpc" not in dict(server.calls)
    assert max(line["sampler_gap"] for line in steps(umbel.Run("run"))) < 1e-4


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("copies", [False, True])
def test_what_is_sent_is_what_the_folder_holds_and_a_copy_does_not_move(name, copies):
    model = make_model(name)
    publisher = Publisher(Replicas(World(), Network(model), None), Path(), "w", copies)
    saving.save_network(Network(model), None, lambda each: each, Path("folder"), untied=True)
    pieces = publisher.pieces()
    for parameter in model.parameters() if copies else ():
        parameter.data += 1
    sent = {key: each for piece in pieces() for key, each in piece.items()}
    torch.testing.assert_close(sent, load_file("folder/model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ([], True),
        (["vllm.sleep=true"], True),
        (["distributed.strategy=fsdp"], True),
        (["vllm.sleep=true", "distributed.strategy=fsdp"], False),
        (["vllm.tensor_parallel=2"], False),
        (["lora=true"], False),
        (["vllm.transfer=false"], False),
    ],
)
def test_where_it_is_tried(settings, keys, expected):
    config = load_config(settings, ["sampling.engine=vllm", *keys])
    assert may_transfer(config, torch.device("cuda"), 2) == expected
    assert not may_transfer(config, torch.device("cpu"), 2)
