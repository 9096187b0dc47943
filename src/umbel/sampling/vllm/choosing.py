"""Check that vLLM can serve a config, and choose which processes drive one."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from umbel.config import Config
from umbel.distributed.disks import ranks_without
from umbel.distributed.world import World
from umbel.errors import InputError
from umbel.model.hardware import choose_device, choose_dtype, dtype_name
from umbel.model.network import Network
from umbel.sampling.vllm.backend import SUPPORTED, Backend
from umbel.sampling.vllm.local import Local
from umbel.sampling.vllm.pool import ServerPool
from umbel.sampling.vllm.server import Server, lora_rank
from umbel.system.importing import require_extra

_UNSERVED_OPTIONS = "lora_bias alora_invocation_tokens layer_replication use_bdlora use_qalora"
# umbel's key, by PEFT's name.
_UNSERVED = {"use_dora": "dora", "modules_to_save": "modules_to_save"}
_UNSERVED |= {name: f"options.{name}" for name in _UNSERVED_OPTIONS.split()}
_REWRITING_THE_BASE = "pissa", "olora", "corda", "loftq"  # of which vLLM would hold the old one
TOWER_ADAPTER = (
    "model.train_vision: vLLM would sample without the adapter on the vision tower. Set it to "
    'false and leave the tower out of the adapter, or use sampling.engine = "builtin".'
)


def check_settings(config: Config, adapter: Any) -> None:
    """`adapter` is PEFT's settings, if there is one."""
    if config.sampling.engine == "vllm":
        require_extra("vllm", "sampling.engine", f" {SUPPORTED}.", "'vllm<0.36'")
    if not _model_name(config):
        raise InputError("model: vLLM loads it by name, and this object has none. Save it first.")
    refused = [key for name, key in _UNSERVED.items() if getattr(adapter, name, None)]
    start = getattr(adapter, "init_lora_weights", True)
    if isinstance(start, str) and start.lower().startswith(_REWRITING_THE_BASE):
        refused.append("options.init_lora_weights")
    if adapter and config.model.train_vision:
        raise InputError(TOWER_ADAPTER)
    if refused:
        raise InputError(
            f"lora.{refused[0]}: vLLM cannot sample through such an adapter. "
            'Remove it, or use sampling.engine = "builtin".'
        )
    if config.model.has_adapter and (
        more := Network(config.model.path).trained_beside_the_adapter()
    ):
        raise InputError(
            f"model: {more[0]} trains beside the adapter, and vLLM gets only the adapter. "
            'Freeze it, or use sampling.engine = "builtin".'
        )
    if adapter and config.vllm.dtype == "float32" and choose_device(config.device).type == "cuda":
        raise InputError('vllm.dtype: on a GPU its LoRA kernels refuse float32. Set it to "auto".')


def check_lag(config: Config, processes: int) -> None:
    for why in _against_a_lag(config, processes):
        raise InputError(f"sampling.lag: {why}, or remove the lag.")


def _against_a_lag(config: Config, processes: int) -> Iterator[str]:
    is_local, server = config.sampling.engine == "vllm", 'Set sampling.engine = "vllm-server"'
    if not config.uses_vllm:
        yield f"only vLLM can sample during an update. {server}"
    if is_local and processes > 1:
        yield f"with several processes it needs a server. {server}"
    if is_local and config.vllm.sleep:
        yield "vLLM cannot sleep while it samples. Remove vllm.sleep"
    if not config.objective.corrects:
        yield 'older samples need the importance correction. Set objective.correction = "truncate"'
    for key in config.sampling.filters:
        yield f"the importance correction is off with sampling.{key}. Remove that"
    for key, environment in config.environments.items():
        if not environment.threads:
            yield f"tools then run on a thread. Set {key}.threads = true"
        if environment.rollout:
            yield "environment.rollout could read the model while it moves. Remove that"


def drivers(config: Config, world: World) -> list[int]:
    """The processes that send requests. A server batches them anyway, so one does."""
    if config.sampling.engine == "vllm-server":
        return [0]
    split = config.vllm.tensor_parallel
    if world.size > 1 and world.local_size % split:
        raise InputError(
            f"vllm.tensor_parallel: {split} does not divide a machine's {world.local_size} "
            "processes. Choose a number that does."
        )
    return list(range(0, world.size, split))


def may_transfer(config: Config, device: torch.device, processes: int) -> bool:
    """Whether the weights may reach vLLM without the disk. It takes adapters only from there."""
    settings = config.vllm
    if not settings.transfer or config.lora or config.model.has_adapter or not has_cuda(device):
        return False
    # Woken, it needs the weights again, at a time when the other processes may not be gathering.
    is_sharded = config.distributed.strategy == "fsdp" and processes > 1
    is_alone = settings.tensor_parallel == 1 and not (settings.sleep and is_sharded)
    return config.sampling.engine == "vllm-server" or is_alone


def has_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def weights_folder(config: Config, run: Path) -> Path:
    return Path(config.vllm.folder or run).expanduser()


def require_seen_folder(config: Config, world: World, run: Path) -> None:
    folder = weights_folder(config, run)
    if apart := sorted({*ranks_without(world, folder)} & {*drivers(config, world)}):
        raise InputError(
            f"vllm.folder: process {apart[0]} does not see {folder}, from which its vLLM loads new "
            "weights. Name a folder that all machines share."
        )


def make_backend(
    config: Config,
    adapter: Any,
    device: torch.device,
    dtype: torch.dtype,
    prefix: str,
    warn: Callable[[str], None],
    transfers: bool = False,
) -> Backend:
    settings, name = config.vllm, _model_name(config)
    if config.sampling.engine == "vllm-server":
        urls = [settings.url] if isinstance(settings.url, str) else settings.url
        servers = [Server(url, config, name, adapter, device, prefix, warn) for url in urls]
        return servers[0] if len(urls) == 1 else ServerPool(servers, settings.wait_seconds, warn)
    if settings.sleep and device.type != "cuda":
        raise InputError("vllm.sleep: vLLM sleeps only on a GPU. Remove it.")
    if adapter and device.type == "cuda" and dtype == torch.float32:  # which its kernels refuse
        dtype = choose_dtype("auto", device)
    tokenizer = config.model.tokenizer if isinstance(config.model.tokenizer, str) else None
    arguments = {
        "model": name,
        "revision": config.model.revision,
        "tokenizer": tokenizer,
        # Left out, it would be the model's revision.
        "tokenizer_revision": "main" if tokenizer and config.model.revision else None,
        "trust_remote_code": config.model.trust_remote_code,
        "dtype": dtype_name(dtype) if settings.dtype == "auto" else settings.dtype,
        "gpu_memory_utilization": settings.memory_share,
        "max_model_len": settings.max_length or -1,  # the longest that fits its share
        "enable_prefix_caching": settings.prefix_caching,
        "tensor_parallel_size": settings.tensor_parallel,
        "enable_sleep_mode": settings.sleep,
        "weight_transfer_config": {"backend": "ipc"} if transfers else None,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
    } | ({"enable_lora": True, "max_lora_rank": lora_rank(adapter)} if adapter else {})
    return Local({k: v for k, v in arguments.items() if v is not None} | settings.options, device)


def _model_name(config: Config) -> str:
    return getattr(config.model.path, "name_or_path", config.model.path)
