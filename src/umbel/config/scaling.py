"""The tables for several processes and for vLLM."""

from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from umbel.config.table import Float, Int, Keywords, Table
from umbel.errors import brief


class DistributedConfig(Table):
    """Under `torchrun` or `accelerate launch`. See [Scaling](scaling.md)."""

    strategy: Literal["data_parallel", "fsdp"] = "data_parallel"
    """`fsdp` shards the weights, the reference and the optimizer. In one process both are alike."""
    timeout_seconds: Float = Field(default=60.0, ge=5)
    """A process that has shown no sign of life for this long is given up, and all exit. One that
    is only busy is waited for."""


class VllmConfig(Table):
    """For `sampling.engine = "vllm"` or `"vllm-server"`. See [vLLM](vllm.md)."""

    folder: str | None = Field(default=None, min_length=1)
    """Where new weights are written for vLLM to read. By default in the run's folder."""
    transfer: bool = True
    """On a GPU, send whole weights through vLLM's weight-transfer interface, and not through
    `folder`. See [New weights](vllm.md#new-weights)."""
    max_gap: Float | None = Field(default=None, gt=0)
    """The most that its log-probs may differ from the trainer's, on average, after an update. By
    default 0.1, or 0.5 with `model.quantize`."""
    url: str | list[str] = "http://127.0.0.1:8000"
    """The server's address, or a list of several. A key is read from `VLLM_API_KEY`."""
    wait_seconds: Float = Field(default=300.0, ge=0)
    """How long to wait for a server that is starting, or starting again."""
    timeout_seconds: Float = Field(default=1800.0, gt=0)
    """How long the server may take over one request."""
    memory_share: Float = Field(default=0.3, gt=0, le=1)
    """In process: the share of the device's memory that vLLM takes."""
    max_length: Int | None = Field(default=None, ge=2)
    """In process: the longest prompt and completion together. By default the model's, or as
    much as `memory_share` has room for."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """In process: what it computes in. `auto` is the trainer's."""
    prefix_caching: bool = True
    """In process: share the KV cache of equal prefixes."""
    tensor_parallel: Int = Field(default=1, ge=1)
    """In process: over how many GPUs each copy is split."""
    sleep: bool = False
    """In process: give its GPU memory back between rollouts."""
    options: Keywords = Field(default={})
    """In process: further arguments for `vllm.LLM`."""

    @field_validator("url", mode="plain")
    @classmethod
    def _addresses(cls, given: Any) -> str | list[str]:
        if not isinstance(given, list | tuple):
            return _address(given)
        urls = [*map(_address, given)]
        if not urls or len(set(urls)) < len(urls):
            raise ValueError(f"found {brief(given)}. Name each server once.")
        return urls


def _address(url: Any) -> str:
    parts = urlsplit(url if isinstance(url, str) else "")
    if parts.username or parts.query:
        raise ValueError("it holds a credential or a query. Put a key in VLLM_API_KEY instead.")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"found {url!r}. Write it as in http://127.0.0.1:8000.")
    return url.rstrip("/").removesuffix("/v1")


SERVER_KEYS = "url", "wait_seconds", "timeout_seconds"
_OF_BOTH = "folder", "transfer", "max_gap"
IN_PROCESS_KEYS = tuple(key for key in VllmConfig.model_fields if key not in SERVER_KEYS + _OF_BOTH)
