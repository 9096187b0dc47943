"""Send whole weights through vLLM's weight-transfer interface: CUDA IPC to one on the same GPU, and
NCCL to a server. The folder on disk is the reference, and the fallback."""

import base64
import pickle
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from umbel.errors import InputError, TrainingError, first_line
from umbel.model.hardware import dtype_name
from umbel.sampling.vllm.backend import Interrupted, Pieces

SERVER_FLAG = """--weight-transfer-config '{"backend": "nccl"}'"""
_ENGINES = "vllm.distributed.weight_transfer"
_one_at_a_time = threading.Lock()  # the broadcasts to several servers share a CUDA stream


def ipc_update(piece: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    """What vLLM needs to read `piece` where it lies. It must stay alive until vLLM has."""
    torch.cuda.synchronize(device)  # the other process does not wait for this one's stream
    gpu = str(torch.cuda.get_device_properties(device).uuid)
    handles = [{gpu: reduce_tensor(each)[1]} for each in piece.values()]
    return {
        "names": [*piece],
        "dtype_names": [dtype_name(each.dtype) for each in piece.values()],
        "shapes": [[*each.shape] for each in piece.values()],
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode(),
    }


class NcclLink:
    """vLLM's own trainer-side engine, joined to one server. To that, this is the client, and
    `_Source` the weights."""

    def __init__(self, url: str, call: Callable[..., Any], device: torch.device) -> None:
        """`call` takes a method, a route and a body."""
        self._url, self._call, self._device = url, call, device
        self._source = _Source(device)
        self._engine: Any = None
        self._version = ""  # by which a server shows that it has not restarted since the last

    def send(self, pieces: Pieces) -> None:
        with _one_at_a_time, torch.cuda.device(self._device):
            self._source.pieces = pieces
            try:
                if self._call("GET", "/weight_info")["weight_version"] != self._version:
                    self.drop()
                self._engine = self._engine or self._join()
                self._engine.send_weights()
            except BaseException as error:
                self.drop()
                if isinstance(error, RuntimeError | AssertionError):  # NCCL's, or of an abort
                    raise Interrupted(f"NCCL failed: {first_line(error)}") from None
                raise
            finally:
                self._source.pieces = list

    def drop(self) -> None:
        """This also ends a broadcast that nobody receives. The next `send` joins again."""
        engine, self._engine = self._engine, None
        if engine:
            engine.shutdown()

    def close(self) -> None:
        if self._engine:
            with suppress(Interrupted, InputError, TrainingError):
                self._call("POST", "/shutdown_weight_transfer_engine", None, 5)
        self.drop()

    def check(self) -> None:
        """Raise if the two cannot be joined."""
        info = self._call("GET", "/server_info?config_format=json") or {}
        configured = info.get("vllm_config", {}).get("weight_transfer_config") or {}
        if configured.get("backend") != "nccl":
            raise TrainingError(f"The server at {self._url} was started without {SERVER_FLAG}.")
        if not find_spec("vllm"):
            raise TrainingError("vLLM is not installed where umbel runs.")

    def _join(self) -> Any:
        self.check()
        nccl = import_module(f"{_ENGINES}.nccl_engine")
        host, port = _reachable_from(self._url)
        size = 1 + self._call("GET", "/get_world_size")["world_size"]
        # Packing would take 2 GB of buffers on both sides.
        meeting = nccl.NCCLTrainerInitInfo(host, port, size, packed=False, rank=0)
        engine = nccl.NCCLTrainerWeightTransferEngine
        return engine.trainer_init(meeting, client=self, source=self._source)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._call("POST", "/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._call("POST", "/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """On a thread of its own, beside the broadcast."""
        try:
            self._call("POST", "/update_weights", {"update_info": update_info})
        except BaseException:
            self.drop()
            raise

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._version = f"umbel-{secrets.token_hex(4)}"
        self._call("POST", "/finish_weight_update", {"weight_version": self._version})


class _Source:
    def __init__(self, device: torch.device) -> None:
        self.pieces: Pieces = list
        self._device = device
        self._metadata: list[Any] = []

    def metadata(self) -> list[Any]:
        describe = import_module(f"{_ENGINES}.base").ParamMeta
        self._metadata = self._metadata or [
            describe(name, each.dtype, tuple(each.shape)) for name, each in _flat(self.pieces())
        ]
        return self._metadata

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, each.to(self._device)) for name, each in _flat(self.pieces()))


def _flat(pieces: Iterable[dict[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    return (entry for piece in pieces for entry in piece.items())


def _reachable_from(url: str) -> tuple[str, int]:
    """This machine's address on the way to `url`, and a port that is free there."""
    parts = urlsplit(url)
    with socket.socket(type=socket.SOCK_DGRAM) as route, socket.socket() as free:
        route.connect((parts.hostname, parts.port or 80))  # which sends nothing
        free.bind((route.getsockname()[0], 0))
        return free.getsockname()
