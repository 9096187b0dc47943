"""A vLLM that umbel starts, beside the trainer on the same device.

It gets an interpreter of its own, as it would otherwise take the launcher's process group for its
own and start the user's script again.
"""

import os
from collections import deque
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch

from umbel.errors import InputError, TrainingError, user_traceback
from umbel.sampling.vllm.backend import (
    IMAGES,
    SUPPORTED,
    ImagePrompt,
    Job,
    Pieces,
    VllmOutput,
    Weights,
    sampling_parameters,
)
from umbel.sampling.vllm.transfer import ipc_update
from umbel.system.signals import uninterrupted
from umbel.system.worker import Worker, WorkerDied

_LAUNCHERS = "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_"


class Local:
    def __init__(self, arguments: dict[str, Any], device: torch.device) -> None:
        """`arguments` are those of `vllm.LLM`, whose first GPU is `device`."""
        first, count = device.index or 0, arguments["tensor_parallel_size"]
        gpus = range(first, first + count) if device.type == "cuda" else None
        self._worker, self._device = Worker(partial(_Host, arguments, gpus)), device

    @property
    def receivers(self) -> list["Local"]:
        return [self]

    def start(self) -> None:
        try:
            self._worker.start()
        except WorkerDied as error:
            raise _died(error) from None

    def load(self, weights: Weights) -> None:
        bare = weights._replace(pieces=None)
        if weights.pieces and self._call("lacks", bare):
            self.receive(weights.pieces)
        self._call("load", bare)

    def receive(self, pieces: Pieces) -> None:
        left = iter(pieces())
        with uninterrupted():
            try:
                self._call("begin_update")
                for piece in left:
                    there = {name: each.to(self._device) for name, each in piece.items()}
                    self._call("update", ipc_update(there, self._device))
                self._call("end_update")
            finally:
                deque(left, maxlen=0)  # other processes may be gathering them with this one
        torch.cuda.ipc_collect()

    def checksums(self) -> dict[str, str]:
        return self._call("checksums")

    def stop_transfers(self) -> None:
        """It may be half way through one."""
        self.close()
        self.start()

    def generate(self, jobs: list[Job]) -> list[list[VllmOutput]]:
        return self._call("generate", jobs)

    def probe(self, job: Job) -> dict[str, list[VllmOutput]]:
        return {"": self.generate([job])[0]}

    def rest(self) -> None:
        self._call("rest")

    def close(self) -> None:
        self._worker.stop()

    def _call(self, *call: Any) -> Any:
        try:
            return self._worker.call(call, None)
        except WorkerDied as error:
            raise _died(error) from None


def _died(error: WorkerDied) -> TrainingError:
    return TrainingError(f"vLLM failed: {error}. Its messages are above. Check vllm.memory_share.")


class _Host:
    """The other interpreter's side."""

    def __init__(self, arguments: dict[str, Any], gpus: range | None) -> None:
        for name in [name for name in os.environ if name.startswith(_LAUNCHERS)]:
            del os.environ[name]
        if gpus is not None:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            names = visible.split(",") if visible else list(map(str, range(gpus.stop)))
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[gpus.start : gpus.stop])
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        if "weight_transfer_config" in arguments:  # IPC handles are pickles, and come from us alone
            os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        try:
            self._vllm = import_module("vllm")
            self._llm = self._vllm.LLM(**arguments)
        except Exception as error:
            raise InputError(
                f"sampling.engine: vLLM did not start ({SUPPORTED}). Fix the error below, check "
                f'the table [vllm], or use engine = "builtin".\n{user_traceback(error)}'
            ) from None
        self._sleeps, self._asleep = bool(arguments.get("enable_sleep_mode")), set[str]()
        self._loaded: Weights | None = None
        self._adapter: Any = None

    def __call__(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def lacks(self, weights: Weights) -> bool:
        return weights != self._loaded

    def begin_update(self) -> None:
        self._wake("weights")
        self._llm.init_weight_transfer_engine({"init_info": {}})
        self._llm.start_weight_update()

    def update(self, update_info: dict[str, Any]) -> None:
        self._llm.update_weights({"update_info": update_info})

    def end_update(self) -> None:
        self._llm.finish_weight_update()

    def checksums(self) -> dict[str, str]:
        by_worker = self._llm.collective_rpc("compute_weight_checksums")
        return {name: value for each in by_worker for name, value in each.items()}

    def load(self, weights: Weights) -> None:
        self._wake("weights")  # loading needs room, so the KV cache comes back after it
        if self.lacks(weights):
            self._load(weights)
        self._wake("kv_cache")
        self._adapter = None
        if weights.is_adapter:
            request = import_module("vllm.lora.request").LoRARequest
            self._adapter = request(weights.name, weights.number, str(weights.folder))

    def rest(self) -> None:
        if self._sleeps:
            # Level 1 copies the weights to main memory and back, and level 2 drops them.
            self._llm.sleep(level=1 if self._adapter else 2)
            self._asleep = {"weights", "kv_cache"}
            self._loaded = self._loaded if self._adapter else None

    def _wake(self, tag: str) -> None:
        if tag in self._asleep:
            self._llm.wake_up(tags=[tag])
            self._asleep.remove(tag)

    def _load(self, weights: Weights) -> None:
        if weights.folder and not weights.is_adapter:
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(weights.folder)})
        if weights.is_adapter and self._loaded:
            self._llm.llm_engine.remove_lora(self._loaded.number)
        if weights.has_tower:
            self._llm.llm_engine.reset_encoder_cache()
        if self._llm.reset_prefix_cache() is False:
            raise RuntimeError("vLLM did not reset its prefix cache")
        self._loaded = weights

    def generate(self, jobs: list[Job]) -> list[list[VllmOutput]]:
        results = self._llm.generate(
            [_prompt(ids, parameters.get(IMAGES)) for ids, parameters in jobs],
            [self._vllm.SamplingParams(**sampling_parameters(job)) for job in jobs],
            lora_request=self._adapter,
            use_tqdm=False,
        )
        return [
            [
                _written(each, result.prompt_token_ids if IMAGES in job[1] else None)
                for each in result.outputs
            ]
            for job, result in zip(jobs, results, strict=True)
        ]


def _prompt(ids: Sequence[int], sent: ImagePrompt | None) -> dict[str, Any]:
    if not sent:
        return {"prompt_token_ids": list(ids)}
    images = {"multi_modal_data": {"image": sent.pictures}, "mm_processor_kwargs": sent.options}
    return {"prompt_token_ids": sent.ids} | images


def _written(output: Any, prompt_ids: list[int] | None) -> VllmOutput:
    ids = list(output.token_ids)
    logprobs = [step[token].logprob for token, step in zip(ids, output.logprobs, strict=True)]
    return VllmOutput(ids, logprobs, output.finish_reason, prompt_ids)
