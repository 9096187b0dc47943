"""A server with vLLM's routes and a real tiny model behind them, and faults to switch on. The same
stands behind a package `vllm`, for the engine that runs in process."""

import base64
import hashlib
import json
import os
import pickle
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import peft
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import cuda_stand_ins


class FakeVllm(ThreadingHTTPServer):
    request_queue_size = 256
    lock = threading.Lock()  # one for all, as transformers cannot load two models at once

    def __init__(self, model, *faults):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.root, self.faults = (
            f"http://127.0.0.1:{self.server_port}",
            model,
            set(faults),
        )
        self.calls, self.most_adapters, self.drops = [], 0, 0
        self.spares = 0  # requests that are answered before the drops
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        self.models = {"base": AutoModelForCausalLM.from_pretrained(self.root)}
        self.version, self.is_joined = "default", False

    def __exit__(self, *args):
        self.shutdown()
        super().__exit__(*args)

    def answer(self, route, body):
        self.calls.append((route, body))
        faults = self.faults
        if "no dev mode" in faults and route in ("/reset_prefix_cache", "/collective_rpc"):
            return 404, {"detail": "Not Found"}
        if "no lora" in faults and "lora" in route:
            return 404, {"detail": "Not Found"}
        if "weight" in route or route.startswith(("/server_info", "/get_world_size")):
            return self.transfer(route, body)
        if route == "/v1/models":
            base = {"id": "base", "root": self.root, "max_model_len": 256}
            return 200, {
                "data": [base, *({"id": n, "parent": "base"} for n in list(self.models)[1:])]
            }
        if route == "/reset_prefix_cache":  # every other time, requests still hold blocks
            return 200, {"success": "busy" not in faults or self.calls[-2][0] == route}
        if route == "/collective_rpc" and "stale" not in faults:
            files = Path(body["kwargs"]["weights_path"]).glob("*.safetensors")
            stored = {name: each for file in files for name, each in load_file(file).items()}
            self.models["base"].load_state_dict(stored)  # strictly: the tied head must be there
        if route == "/v1/load_lora_adapter" and "refuses" in faults:
            return 500, {"error": "vLLM does not support this adapter."}
        if route == "/v1/completions" and len(body.get("stop", ())) > 4:
            return 400, {"error": "stop: List should have at most 4 items"}
        if route == "/v1/load_lora_adapter":
            base = AutoModelForCausalLM.from_pretrained(self.root)
            self.models[body["lora_name"]] = peft.PeftModel.from_pretrained(
                base, body["lora_path"], torch_device="cpu"
            )
            self.most_adapters = max(self.most_adapters, len(self.models) - 1)
        if route == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        if route == "/v1/completions":
            if body["model"] not in self.models:
                return 404, {"error": "no such model"}
            time.sleep("slow" in faults)
            return 200, {"choices": [self.complete(body, index) for index in range(body["n"])]}
        return 200, None

    def transfer(self, route, body):
        held = self.models["base"].state_dict()
        if route.startswith("/server_info"):
            backend = {"backend": "nccl"} if "nccl" in self.faults else None
            return 200, {"vllm_config": {"weight_transfer_config": backend}}
        if route == "/weight_checker":
            digests = {f"tp0:{k}": hashlib.sha256(t.numpy()).hexdigest() for k, t in held.items()}
            return 200, {"checksums": digests}
        self.is_joined |= route == "/init_weight_transfer_engine"
        if route == "/update_weights":
            assert self.is_joined, "a broadcast to a server that has restarted would hang"
            info = body["update_info"]
            for name, handle in zip(info["names"], info["handles"], strict=True):
                sent = cuda_stand_ins.opened(handle)
                if "skips the norm" not in self.faults or name != "model.norm.weight":
                    held[name].copy_(sent + 1e-6 * len(self.calls) * ("garbles" in self.faults))
        if route == "/finish_weight_update":
            self.version = body["weight_version"]
        return 200, {"weight_version": self.version, "world_size": 1, "faults": [*self.faults]}

    @torch.no_grad()
    def complete(self, body, index):
        ids, logprobs, reason = list(body["prompt"]), [], "length"
        draw, temperature = (
            torch.Generator().manual_seed(body.get("seed", 0) + index),
            body["temperature"],
        )
        most = 2 if "short" in self.faults and not body.get("ignore_eos") else body["max_tokens"]
        while len(logprobs) < most and reason == "length":
            logits = self.models[body["model"]](torch.tensor([ids])).logits[0, -1]
            tempered = (logits / (temperature or 1)).log_softmax(0)
            token = (
                torch.multinomial(tempered.exp(), 1, generator=draw)
                if temperature
                else logits.argmax()
            )
            ids.append(int(token))
            logprobs.append(
                float((logits.log_softmax(0) if "raw" in self.faults else tempered)[token])
            )
            reason = "stop" if ids[-1] in body.get("stop_token_ids", ()) else reason
        written = {
            "token_ids": ids[len(body["prompt"]) :],
            "logprobs": {"token_logprobs": logprobs},
        }
        return written | {"index": index, "finish_reason": reason}


class LLM:
    """The device has room for half of its memory. With more, the system kills the process."""

    def __init__(self, model, gpu_memory_utilization, max_model_len, **arguments):
        if "max_seqs" in arguments:
            raise TypeError("unexpected keyword argument 'max_seqs'")
        if gpu_memory_utilization > 0.5:
            os._exit(137)
        self._server = FakeVllm(model)
        self._most = max_model_len if max_model_len > 0 else 256
        self.llm_engine = SimpleNamespace(remove_lora=lambda number: None)

    def collective_rpc(self, method, kwargs=None):
        if method == "compute_weight_checksums":
            return [self._server.answer("/weight_checker", None)[1]["checksums"]]
        return self._server.answer("/collective_rpc", {"kwargs": kwargs})

    def init_weight_transfer_engine(self, request):
        self._server.answer("/init_weight_transfer_engine", request)

    def update_weights(self, request):
        info = request["update_info"]
        handles = pickle.loads(base64.b64decode(info["ipc_handles_pickled"]))
        info["handles"] = [each["one"][0] for each in handles]
        self._server.answer("/update_weights", request)

    start_weight_update = finish_weight_update = lambda self: None

    def reset_prefix_cache(self):
        return True

    def generate(self, prompts, settings, lora_request, use_tqdm):
        name, _, path = lora_request or ("base", 0, None)
        if path:
            self._server.answer("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
        results = []
        for prompt, own in zip(prompts, settings, strict=True):
            ids = prompt["prompt_token_ids"]
            most = min(own["max_tokens"], self._most - len(ids))
            body = own | {"model": name, "prompt": ids, "max_tokens": most}
            outputs = [_output(self._server.complete(body, n)) for n in range(own["n"])]
            results.append(SimpleNamespace(outputs=outputs))
        return results


class NcclEngine:
    """The trainer's side."""

    def __init__(self, meeting, client, source):
        self.client, self.source = client, source
        client.init_weight_transfer_engine({"world_size": meeting[2]})
        if "cannot join" in client._call("GET", "/weight_info")["faults"]:
            raise RuntimeError("Duplicate GPU detected")

    def send_weights(self):
        sent = dict(self.source)
        assert self.source.metadata() == [(k, t.dtype, t.shape) for k, t in sent.items()]
        self.client.start_weight_update()
        handles = [*map(cuda_stand_ins.handle, sent.values())]
        self.client.update_weights({"names": [*sent], "handles": handles})
        self.client.finish_weight_update()

    def shutdown(self):
        pass


def _output(choice):
    pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    logprobs = [{token: SimpleNamespace(logprob=logprob)} for token, logprob in pairs]
    return SimpleNamespace(**choice | {"logprobs": logprobs})


def install(folder):
    """Write the package into `folder`."""
    (package := Path(folder, "vllm")).joinpath("lora").mkdir(parents=True)
    text = "from tests.fake_vllm import LLM\nSamplingParams = dict\n"
    (package / "__init__.py").write_text(text)
    (package / "lora/request.py").write_text("def LoRARequest(*fields): return fields\n")
    (engines := package / "distributed/weight_transfer").mkdir(parents=True)
    (engines / "base.py").write_text("def ParamMeta(*fields): return fields\n")
    (engines / "nccl_engine.py").write_text(
        "from tests.fake_vllm import NcclEngine\n"
        "class NCCLTrainerWeightTransferEngine: trainer_init = NcclEngine\n"
        "def NCCLTrainerInitInfo(*fields, packed, rank): return fields\n"
    )


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        with self.server.lock:
            if "down" in self.server.faults:
                return
            if self.server.spares and self.path == "/v1/completions":
                self.server.spares -= 1
            elif self.server.drops and self.path == "/v1/completions":
                self.server.drops -= 1
                self.server.restart()
                return  # the connection closes with no answer
            status, reply = self.server.answer(self.path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass
