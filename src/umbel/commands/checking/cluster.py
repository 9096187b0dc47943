"""Plan a run on GPUs that are not at hand, from the shapes of the model alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from umbel.config import Config
from umbel.model.sizes import count_sizes
from umbel.runtime.fitting import least_setup
from umbel.runtime.loaded import adapter_for
from umbel.store.runs_as_models import with_run_as_model
from umbel.system.terminal import ConsolePrinter, counted
from umbel.training.algorithms import can_be_sharded
from umbel.training.footprint import SPARE, Setup, gigabytes
from umbel.training.tensor_files import FILE_BYTES

_PROMPT_TOKENS, _SAMPLING_ROWS = 512, 128
_SERVERS_ROOM = 1.3  # its weights and a KV cache, over its weights


@dataclass(frozen=True)
class Plan:
    strategy: str
    trainers: int  # GPUs, and so processes
    server_gpus: int  # 0 if umbel samples by itself
    device_bytes: dict[str, float]  # of each trainer, by purpose
    host_bytes: float  # of the first machine, for weights that are loaded or saved
    fits: bool

    @property
    def name(self) -> str:
        server = f", a vLLM server on {self.server_gpus}" if self.server_gpus else ""
        return f"{self.strategy} on {counted(self.trainers, 'GPU')}{server}"


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpu_bytes: float
    per_machine: int

    def plans(self, config: Config, warn: Callable[[str], None]) -> list[Plan]:
        """The simplest comes first."""
        config = with_run_as_model(config, warn)
        dtype = "bfloat16" if config.dtype == "auto" else config.dtype
        sizes, adapter = count_sizes(config.model), adapter_for(config, warn)
        found = []
        for strategy, is_served in _ways(config):
            served = self._server_gpus(2 * sizes.parameters) if is_served else 0
            if (trainers := self.gpus - served) < (2 if strategy == "fsdp" else 1):
                continue
            engine = {"engine": "vllm-server" if is_served else "builtin"}
            keys = {
                "dtype": dtype,
                "sampling": config.sampling.model_copy(update=engine),
                "distributed": config.distributed.model_copy(update={"strategy": strategy}),
            }
            own = config.model_copy(update=keys)
            setup = _at_full_length(
                least_setup(own, sizes, adapter, torch.device("cpu"), trainers), own, trainers
            )
            fits = setup.total() * SPARE <= self.gpu_bytes
            host = self._host_bytes(setup, trainers, is_served, bool(config.sampling.lag))
            found.append(Plan(strategy, trainers, served, setup.parts(), host, fits))
        return found

    def launch_line(self, plan: Plan) -> str:
        machines = math.ceil(plan.trainers / self.per_machine)
        where = f"--nproc-per-node {plan.trainers}"
        if machines > 1:
            where = f"--nnodes {machines} --node-rank RANK --master-addr HOST --nproc-per-node GPUS"
        keys = " distributed.strategy=fsdp" * (plan.strategy == "fsdp")
        keys += " sampling.engine=vllm-server vllm.url=URL" * bool(plan.server_gpus)
        return f"{f'torchrun {where} -m ' * (plan.trainers > 1)}umbel train CONFIG{keys}"

    def _server_gpus(self, weight_bytes: float) -> int:
        """A power of two, as tensor parallelism needs."""
        return 2 ** max(0, math.ceil(math.log2(_SERVERS_ROOM * weight_bytes / self.gpu_bytes)))

    def _host_bytes(self, setup: Setup, trainers: int, is_served: bool, lags: bool) -> float:
        """A process that writes a checkpoint holds a file of it, or reads the embeddings. Rank 0
        keeps a copy of whole weights for a server, if it could not read them again."""
        sizes, is_sharded = setup.sizes, setup.shards > 1
        trained = sizes.trainable if setup.adapter is None else setup.adapter
        each = max(min(FILE_BYTES, 8 * trained / setup.shards), 4 * sizes.vocabulary * sizes.hidden)
        copies = is_served and setup.adapter is None and (is_sharded or lags)
        writers = min(trainers, self.per_machine) if is_sharded else 1
        return writers * each + setup.weight_bytes() * copies


def _ways(config: Config) -> Iterator[tuple[str, bool]]:
    shards = can_be_sharded(config.optimizer) and not (
        config.model.quantize or config.model.train_vision
    )
    for is_served in (False, True) if config.samples else (False,):
        yield from ((each, is_served) for each in ["data_parallel", *["fsdp"] * shards])


def _at_full_length(setup: Setup, config: Config, trainers: int) -> Setup:
    """One whole sequence in the update, and a process's share of a step in the KV cache."""
    sampling, prompt = config.sampling, config.data.max_prompt_tokens or _PROMPT_TOKENS
    groups = math.ceil(sampling.prompts / trainers)
    rows = min(groups * sampling.group_size, config.memory.sampling_rows or _SAMPLING_ROWS)
    cached = math.ceil(rows / sampling.group_size) * prompt + rows * sampling.max_tokens
    return replace(
        setup, tokens=prompt + sampling.max_tokens, cached_tokens=cached * bool(setup.cached_tokens)
    )


def show_plans(printer: ConsolePrinter, cluster: Cluster, plans: list[Plan]) -> None:
    size = f"{counted(cluster.gpus, 'GPU')} of {cluster.gpu_bytes / 1e9:g} GB"
    printer.say(f"On {size}, by calculation. No weights were loaded.", "bold")
    for plan in plans:
        parts = " + ".join(f"{gigabytes(n)} {name}" for name, n in plan.device_bytes.items())
        total, verdict = (
            gigabytes(sum(plan.device_bytes.values())),
            "fits" if plan.fits else "no room",
        )
        printer.say(
            f"\n{plan.name}: {total} GB each, {verdict}", "green" if plan.fits else "yellow"
        )
        printer.say(
            f"  {parts}\n  main memory for weights: {gigabytes(plan.host_bytes)} GB a machine"
        )
    if best := next((plan for plan in plans if plan.fits), None):
        printer.say(f"\nUse {best.name}:\n  {cluster.launch_line(best)}", "bold")
    else:
        printer.say(
            '\nNothing fits. Use more GPUs, LoRA, model.quantize = "4bit" or a smaller model.',
            "bold",
        )


def plans_as_dict(cluster: Cluster, plans: list[Plan]) -> dict[str, Any]:
    return {"plans": [vars(plan) | {"command": cluster.launch_line(plan)} for plan in plans]}
