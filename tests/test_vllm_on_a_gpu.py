"""What vLLM is asked for on a pretend GPU, with a stand-in for its Python interface."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

import umbel
from tests import cuda_stand_ins
from tests.fake_vllm import LLM, FakeVllm
from tests.pretend import pretending
from tests.test_memory import config_only, refusal_of
from tests.test_training import with_held_out
from umbel.config import load_config
from umbel.sampling.vllm import choosing, local
from umbel.sampling.vllm.server import Server
from umbel.training.optimizer import Optimizer


class Llm:
    """Asleep at level 2 it has no weights, and it cannot wake while the trainer keeps its cache."""

    def __init__(self, served, gpu, events, **arguments):
        self.served, self.gpu, self.events = served, gpu, events
        self.asleep, self.has_weights = set(), True
        self.llm_engine = SimpleNamespace(remove_lora=lambda number: None)
        events.append(("start", arguments))

    def sleep(self, level):
        self.events.append(("sleep", level))
        self.asleep, self.has_weights = {"weights", "kv_cache"}, level == 1

    def wake_up(self, tags):
        updated = [emptied for kind, emptied in self.events if kind == "update"]
        assert self.gpu.emptied > max(updated, default=-1), "CUDA out of memory"
        self.asleep -= set(tags)

    def init_weight_transfer_engine(self, request):
        self.served.answer("/init_weight_transfer_engine", request)

    def start_weight_update(self):
        assert "weights" not in self.asleep

    def update_weights(self, request):
        LLM.update_weights(SimpleNamespace(_server=self.served), request)

    def finish_weight_update(self):
        self.has_weights = True

    def collective_rpc(self, method, kwargs=None):
        assert "weights" not in self.asleep
        if method == "compute_weight_checksums":
            return [self.served.answer("/weight_checker", None)[1]["checksums"]]
        self.served.answer("/collective_rpc", {"kwargs": kwargs})
        self.has_weights = True

    def reset_prefix_cache(self):
        return True

    def generate(self, prompts, parameters, lora_request, use_tqdm):
        assert (self.asleep, self.has_weights) == (set(), True)
        name, _, path = lora_request or ("base", 0, None)
        if path:
            self.served.answer("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
        bodies = [
            keys | {"model": name, "prompt": prompt["prompt_token_ids"]}
            for prompt, keys in zip(prompts, parameters, strict=True)
        ]
        return [SimpleNamespace(outputs=[self.output(b, n) for n in range(b["n"])]) for b in bodies]

    def output(self, body, index):
        found = self.served.complete(body, index)
        pairs = zip(found["token_ids"], found["logprobs"]["token_logprobs"], strict=True)
        logprobs = [{token: SimpleNamespace(logprob=value)} for token, value in pairs]
        return SimpleNamespace(**found | {"logprobs": logprobs})


@pytest.fixture
def vllm(monkeypatch):
    module = ModuleType("vllm")
    module.SamplingParams, module.LoRARequest = dict, lambda *fields: fields
    for name in ("vllm", "vllm.lora.request"):
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(choosing, "require_extra", lambda *_: None)
    monkeypatch.setattr(local, "os", SimpleNamespace(environ={}))
    return module


@pytest.mark.parametrize(
    ("lora", "transfer", "level", "dtype"),
    [(False, False, 2, "float32"), (False, True, 2, "float32"), (True, True, 1, "float16")],
)
def test_it_sleeps_and_wakes_into_memory_that_the_trainer_has_freed(
    settings, monkeypatch, vllm, lora, transfer, level, dtype
):
    events, clear = [], Optimizer.clear

    class InProcess:
        def __init__(self, build):
            self.start, self.stop = lambda: setattr(self, "host", build()), lambda: None

        def call(self, arguments, _timeout):
            with gpu.suspended():
                return self.host(*arguments)

    monkeypatch.setattr(local, "Worker", InProcess)
    monkeypatch.setattr(
        Optimizer, "clear", lambda o: events.append(("update", gpu.emptied)) or clear(o)
    )
    keys = with_held_out(
        settings, lora=lora, device="auto", vllm={"sleep": True, "transfer": transfer}
    )
    with FakeVllm(settings["model"]) as served, pretending("cuda", (7, 5)) as gpu:
        vllm.LLM = lambda **arguments: Llm(served, gpu, events, **arguments)

        def reduced(tensor):
            assert tensor.is_cuda
            return None, (cuda_stand_ins.handle(tensor.cpu()),)

        with monkeypatch.context() as patch:
            patch.setattr("umbel.sampling.vllm.transfer.reduce_tensor", reduced)
            patch.setattr(torch.cuda, "ipc_collect", lambda: None)
            described = torch.cuda.get_device_properties(0)
            described.uuid = "one"
            patch.setattr(torch.cuda, "get_device_properties", lambda *_: described)
            run = umbel.train(keys, sampling={"engine": "vllm", "max_tokens": 3})
    assert ("/collective_rpc" in dict(served.calls)) != transfer
    assert max(line.get("sampler_gap", 0) for line in run.metrics) < 1e-4
    assert {value for kind, value in events if kind == "sleep"} == {level}
    assert (events[0][1]["dtype"], events[0][1]["max_model_len"]) == (dtype, -1)


def test_the_models_revision_is_not_applied_to_another_tokenizer(settings, monkeypatch):
    monkeypatch.setattr(choosing, "Local", lambda arguments, gpus: arguments)
    model = {"path": "a/b", "revision": "v2", "tokenizer": "c/d"}
    config = load_config(settings | {"model": model, "sampling": {"engine": "vllm"}})
    arguments = choosing.make_backend(config, None, torch.device("cpu"), torch.float32, "", print)
    assert (arguments["revision"], arguments["tokenizer_revision"]) == ("v2", "main")


@pytest.mark.usefixtures("vllm")
def test_a_share_too_small_for_the_unquantized_base_is_refused_before_loading(settings):
    keys = {"model": {"path": config_only("3B"), "quantize": "4bit"}, "lora": True}
    keys["sampling"] = {"engine": "vllm"}
    said = refusal_of(settings, 16, **keys)
    assert "gives vLLM 4.8 GB" in said
    assert "takes 6.2, as it cannot read quantized ones. Raise it to 0.49" in said
    assert "cannot load" in refusal_of(settings, 16, vllm={"memory_share": 0.49}, **keys)
    assert "refuse float32" in refusal_of(settings, vllm={"dtype": "float32"}, **keys)
    assert "cannot load" in refusal_of(settings, vllm={"dtype": "auto"}, **keys)


@pytest.mark.usefixtures("vllm")
def test_sleep_is_advised_where_it_is_enough(settings):
    keys = {"model": config_only("1.5B"), "sampling": {"engine": "vllm"}}
    assert "To fit, set vllm.sleep = true, which" in refusal_of(settings, 35, **keys)


@pytest.mark.parametrize(
    ("visible", "words"),
    [("0", "--gpu-memory-utilization 0.3"), ("4,6", "CUDA_VISIBLE_DEVICES=6 VLLM_SERVER")],
)
def test_the_servers_command_leaves_the_trainer_its_gpu(settings, monkeypatch, visible, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    server = Server("", load_config(settings), "a/b", None, torch.device("cuda", 0), "", print)
    assert words in server._start_line
    assert ("--weight-transfer-config" in server._start_line) == (visible != "0")
