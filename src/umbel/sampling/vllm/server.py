"""A stock `vllm serve`, over HTTP."""

import base64
import io
import json
import os
import shlex
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import requests
import torch

from umbel.config import Config
from umbel.errors import InputError, TrainingError, brief
from umbel.model.identity import same_model
from umbel.sampling.vllm.backend import (
    IMAGES,
    SUPPORTED,
    Interrupted,
    Job,
    Pieces,
    VllmOutput,
    Weights,
    sampling_parameters,
)
from umbel.sampling.vllm.transfer import SERVER_FLAG, NcclLink

_REQUESTS_AT_ONCE = 128
_MOST_RESTARTS_IN_A_CALL = 2
_TOKENS_ROUTE = "/inference/v1/generate"
_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # that vLLM can be started for


def lora_rank(adapter: Any) -> int:
    """What vLLM must make room for, given PEFT's settings."""
    largest = max([adapter.r, *(adapter.rank_pattern or {}).values()])
    return next((rank for rank in _RANKS if rank >= largest), largest)


def _data_url(picture: Any) -> str:
    picture.save(data := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"


def _spare_gpu(device: torch.device) -> str | None:
    """The name of the last GPU that this machine's trainers leave free."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    first = device.index or 0
    taken = names[first : first + int(os.environ.get("LOCAL_WORLD_SIZE", 1))]
    return next((name for name in reversed(names) if name not in taken), None)


class Server:
    def __init__(
        self,
        url: str,
        config: Config,
        model: str,
        adapter: Any,
        device: torch.device,
        prefix: str,
        warn: Callable[[str], None],
    ) -> None:
        """`device` is the trainer's. `prefix` begins the names of this run's adapters."""
        self._device, self._processor_options = device, config.model.processor_options
        self._settings, self._model, self._prefix, self._warn = config.vllm, model, prefix, warn
        self._adapter, self._max_tokens = adapter, config.sampling.max_tokens
        self.url, self._served = url, ""  # the name that the server has for the base model
        self._weights: Weights | None = None
        self._is_loaded = self._sends_images = False
        key = os.environ.get("VLLM_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._link = NcclLink(url, self._call, device)

    @property
    def _start_line(self) -> str:
        lora = f" --enable-lora --max-lora-rank {lora_rank(self._adapter)}" if self._adapter else ""
        options = shlex.quote(json.dumps(self._processor_options))
        images = f" --mm-processor-kwargs {options}" if self._processor_options else ""
        images += " --enable-scale-out" * self._sends_images
        where = share = ""
        if self._device.type == "cuda":  # left alone, it takes all of the first GPU
            spare = _spare_gpu(self._device)
            where = f"CUDA_VISIBLE_DEVICES={spare} " if spare else ""
            share = "" if spare else " --gpu-memory-utilization 0.3 --max-model-len -1"
            share += f" {SERVER_FLAG}" * bool(spare and not lora and self._settings.transfer)
        return (
            f"Start it so ({SUPPORTED}):\n  {where}VLLM_SERVER_DEV_MODE=1 "
            f"{'VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 ' * bool(lora)}vllm serve "
            f"{shlex.quote(self._model)} --host 127.0.0.1 "
            f"--logprobs-mode processed_logprobs --generation-config vllm{lora}{share}{images}"
        )

    @property
    def receivers(self) -> list["Server"]:
        return [self]

    def receive(self, pieces: Pieces) -> None:
        self._link.send(pieces)

    def checksums(self) -> dict[str, str]:
        self._link.check()
        return self._call("POST", "/weight_checker", {"action": "checksum"})["checksums"]

    def stop_transfers(self) -> None:
        self._link.close()
        self.start()

    def start(self) -> None:
        self._link.drop()
        self._wait_for_health()
        try:
            self._identify()
            self._reset_cache()
        except Interrupted as error:
            raise self._error(f"went away ({error}).") from None

    def load(self, weights: Weights) -> None:
        # Every round, even of the same version: it may have restarted since the last.
        self._weights, self._is_loaded = weights, False

    def generate(self, jobs: list[Job]) -> list[list[VllmOutput]]:
        for _ in range(1 + _MOST_RESTARTS_IN_A_CALL):
            try:
                return self.generate_once(jobs)
            except Interrupted as error:
                why, self._is_loaded = str(error), False
            self._warn(f"The vLLM server went away ({why}). It gets the weights again when back.")
            self.start()
        weights = self._weights
        assert weights is not None
        fix = f"It must be able to read {weights.folder}: set vllm.folder to a folder that both see"
        raise TrainingError(
            f"The vLLM server at {self.url} keeps failing ({why}). Look at its log. "
            f"{fix if weights.folder else 'If NCCL is at fault, set vllm.transfer = false'}."
        )

    def generate_once(self, jobs: list[Job]) -> list[list[VllmOutput]]:
        """Raises `Interrupted` where `generate` would wait for it."""
        weights = self._weights
        assert weights is not None
        if not self._is_loaded:
            self._load(weights)
            self._is_loaded = True
        return self._complete_all(weights.name if weights.is_adapter else self._served, jobs)

    def rejoin(self) -> None:
        """After it was lost. Raises `Interrupted` if it still is."""
        self._call("GET", "/health", timeout_seconds=2)
        self._identify()
        self._link.drop()
        self._is_loaded = False

    def probe(self, job: Job) -> dict[str, list[VllmOutput]]:
        return {self.url: self.generate([job])[0]}

    def rest(self) -> None:
        """A server has a device of its own."""

    def close(self) -> None:
        with suppress(Interrupted, InputError, TrainingError):
            self._unload_all_but(None, timeout_seconds=5)
        self._link.close()

    def _wait_for_health(self) -> None:
        deadline, said = time.monotonic() + self._settings.wait_seconds, False
        while True:
            try:
                self._call("GET", "/health", timeout_seconds=10)
                return
            except (Interrupted, TrainingError) as error:
                why = error if isinstance(error, Interrupted) else "no answer"
            waited = f"{self._settings.wait_seconds:g} s (vllm.wait_seconds)"
            if time.monotonic() >= deadline:
                raise self._error(f"did not come up in {waited}: {why}. Correct vllm.url, or:")
            if not said:
                self._warn(f"No vLLM server at {self.url} yet. Waiting up to {waited}.")
            said = True
            time.sleep(1)

    def _identify(self) -> None:
        bases = [each for each in self._models() if not each.get("parent")]
        if not bases:
            raise self._error("lists no model.")
        self._served, root = bases[0]["id"], bases[0].get("root") or bases[0]["id"]
        if same_model(root, self._model) is False:
            raise self._error(f"serves another model, {brief(root)}.")
        if (most := bases[0].get("max_model_len")) and most <= self._max_tokens:
            raise self._error(f"takes only {most} tokens in all. Raise its --max-model-len.")

    def _models(self, timeout_seconds: float | None = None) -> list[dict[str, Any]]:
        return (self._call("GET", "/v1/models", None, timeout_seconds) or {}).get("data") or []

    def _load(self, weights: Weights) -> None:
        path = str(weights.folder)
        if weights.pieces:
            self.receive(weights.pieces)
        elif not weights.is_adapter:
            call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
            self._call("POST", "/collective_rpc", call)
        elif weights.name not in self._unload_all_but(weights.name):
            self._call(
                "POST", "/v1/load_lora_adapter", {"lora_name": weights.name, "lora_path": path}
            )
        if weights.has_tower:
            self._call("POST", "/reset_encoder_cache")
        self._reset_cache()

    def _unload_all_but(self, kept: str | None, timeout_seconds: float | None = None) -> list[str]:
        """This run's adapters only, those of an attempt that was killed among them."""
        names = [each["id"] for each in self._models(timeout_seconds)]
        for name in (name for name in names if name.startswith(self._prefix) and name != kept):
            self._call("POST", "/v1/unload_lora_adapter", {"lora_name": name}, timeout_seconds)
        return names

    def _reset_cache(self) -> None:
        deadline = time.monotonic() + self._settings.timeout_seconds
        # It answers 200, with false, while any request holds blocks.
        while (self._call("POST", "/reset_prefix_cache") or {}).get("success") is False:
            if time.monotonic() > deadline:
                raise self._error("cannot reset its prefix cache. Let nothing else use it.")
            time.sleep(0.2)

    def _complete_all(self, name: str, jobs: list[Job]) -> list[list[VllmOutput]]:
        threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            return list(threads.map(partial(self._complete, name), jobs))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _complete(self, name: str, job: Job) -> list[VllmOutput]:
        if IMAGES in job[1]:
            return self._complete_with_images(name, job)
        body = {"model": name, "prompt": list(job[0]), "return_token_ids": True}
        body |= sampling_parameters(job)
        reply = self._call("POST", "/v1/completions", body)
        try:
            return [
                VllmOutput(
                    list(c["token_ids"]), c["logprobs"]["token_logprobs"], c["finish_reason"]
                )
                for c in sorted(reply["choices"], key=lambda choice: choice["index"])
            ]
        except (KeyError, TypeError):
            raise self._error("gives no token ids or log-probs.") from None

    def _complete_with_images(self, name: str, job: Job) -> list[VllmOutput]:
        """Only this route takes both token ids and images."""
        sent, self._sends_images = job[1][IMAGES], True
        body = {"model": name, "token_ids": sent.ids, "sampling_params": sampling_parameters(job)}
        parts = [{"type": "image_url", "url": _data_url(each)} for each in sent.pictures]
        reply = self._call(
            "POST", _TOKENS_ROUTE, body | {"content_parts": parts, "return_token_ids": True}
        )
        try:
            return [
                VllmOutput(
                    list(c["token_ids"]),
                    [each["logprob"] for each in c["logprobs"]["content"]],
                    c["finish_reason"],
                    reply["prompt_token_ids"],
                )
                for c in sorted(reply["choices"], key=lambda choice: choice["index"])
            ]
        except (KeyError, TypeError):
            raise self._error("gives no token ids or log-probs.") from None

    def _call(
        self, method: str, route: str, body: Any = None, timeout_seconds: float | None = None
    ) -> Any:
        seconds = timeout_seconds or self._settings.timeout_seconds
        try:
            reply = requests.request(
                method,
                self.url + route,
                json=body,
                headers=self._headers,
                timeout=(min(10, seconds), seconds),
                allow_redirects=False,
            )
        except requests.ReadTimeout:
            raise TrainingError(
                f"The vLLM server at {self.url} took over {seconds:g} s for {route}. "
                "Raise vllm.timeout_seconds, or see whether it is paused, asleep or overloaded."
            ) from None
        except requests.RequestException as error:
            raise Interrupted(type(error).__name__) from None
        said = f"{reply.status_code} to {route}: {' '.join(reply.text.split())[:300]}"
        # A server that refuses an adapter answers 500 too, but says why.
        about_lora = "lora" in route and any(w in reply.text.lower() for w in ("rank", "support"))
        if reply.status_code in (401, 403):
            raise self._error(f"answered {reply.status_code}. Put its key in VLLM_API_KEY.")
        restarted = reply.status_code == 404 and route == "/v1/completions"  # the adapter is gone
        if restarted or (reply.status_code >= 500 and not about_lora):
            raise Interrupted(said)
        if reply.status_code != 200:
            raise self._error(
                f"answered {said}\nCheck its flags, its --max-model-len and vllm.folder."
            )
        try:
            return reply.json()
        except ValueError:
            return None

    def _error(self, what: str) -> InputError:
        return InputError(f"vllm.url: the server at {self.url} {what} {self._start_line}")
