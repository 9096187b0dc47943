"""The memory that a run needs on each device, and the smallest change that would make it fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from umbel.model.sizes import Sizes
from umbel.training.masters import GPU_BUCKET

_BYTES_QUANTIZED = {"4bit": 0.5625, "8bit": 1}  # NF4 has an fp32 scale for every 64 values
_LOGITS_AT_ONCE = 2**25
SPARE = 1.15  # what is advised must fit with this much over
_MOST_DEVICES = 512


@dataclass(frozen=True)
class Setup:
    sizes: Sizes
    dtype: torch.dtype
    optimizer: str
    state_bytes: int  # the optimizer's, for each trained parameter
    tokens: int  # in one backward pass, with gradient checkpointing
    cached_tokens: int  # in the built-in sampler's KV cache; 0 if it does not run
    adapter: int | None = None  # its parameters
    quantize: str | None = None
    reference_bytes: int = 0  # for each trained parameter
    splits_masters: bool = False
    shards: int = 1
    vllm_bytes: float = 0  # that it takes of the same device
    vllm_sleeps: bool = False

    def parts(self) -> dict[str, float]:
        """Bytes by purpose, at the fuller of the update and sampling."""
        sizes, value = self.sizes, self.dtype.itemsize
        trained = sizes.trainable if self.adapter is None else self.adapter
        share, weights = trained / self.shards, self.weight_bytes()
        # Under FSDP2 a trained weight is its own master, as is any in fp32.
        is_own_master = self.adapter is None and (value == 4 or self.shards > 1)
        is_split = self.splits_masters and self.adapter is None and self.dtype == torch.bfloat16
        master = 0 if is_own_master else 2 if is_split else 4
        kept = {
            "weights": (weights + is_own_master * trained * (4 - value)) / self.shards,
            "fp32 masters" if self.adapter is None else "adapter": master * share,
            f"{self.optimizer}'s state": self.state_bytes * share,
            "reference": self.reference_bytes * share,
        }
        # Each layer's input, about 30 such vectors of the layer at hand, and some logits.
        activations = self.tokens * (sizes.layers + 30) * sizes.hidden * value
        activations += 8 * min(self.tokens * sizes.vocabulary, _LOGITS_AT_ONCE)
        # The optimizer's step comes after the activations are freed.
        joined = 4 * min(share, GPU_BUCKET) * (is_split and not is_own_master)
        passing = {"activations": activations} if activations >= joined else {"scratch": joined}
        updating: dict[str, float] = {"gradients": 4 * share, **passing}
        updating["vLLM"] = self.vllm_bytes * (not self.vllm_sleeps)
        sampling = {
            "a whole copy to sample from": weights * bool(self.shards > 1 and self.cached_tokens),
            "KV cache": self.cached_tokens * sizes.cache_per_token * value,
            "vLLM": self.vllm_bytes,
        }
        fuller = max(updating, sampling, key=lambda phase: sum(phase.values()))
        return {name: count for name, count in (kept | fuller).items() if count}

    def total(self) -> float:
        return sum(self.parts().values())

    def weight_bytes(self) -> float:
        sizes = self.sizes
        if sizes.given_bytes is not None:
            return sizes.given_bytes
        narrowed = sum(map(math.prod, sizes.linears.values())) if self.quantize else 0
        rest = (sizes.parameters - narrowed) * self.dtype.itemsize
        return rest + narrowed * _BYTES_QUANTIZED.get(self.quantize or "", 0)


def refusal(
    setup: Setup, available: float, half: torch.dtype, processes: int, new_adapter: int
) -> str:
    """The arithmetic, and what would fit. `half` is what `dtype = "auto"` gives."""
    parts = " + ".join(f"{gigabytes(count)} {name}" for name, count in setup.parts().items())
    text = (
        f"it needs at least {gigabytes(setup.total())} GB, and has {gigabytes(available)}: {parts}."
    )

    def first_fit(changes: Iterator[tuple[str, Setup]]) -> str | None:
        fits = ((how, each.total()) for how, each in changes if each.total() * SPARE <= available)
        return next((f"{how}, which needs {gigabytes(need)} GB" for how, need in fits), None)

    here = first_fit(_changes(setup, half, processes, new_adapter))
    ways = filter(None, (here, first_fit(_shardings(setup, processes))))
    advice = "; or ".join(ways) or "use a smaller model"
    return f"{text} To fit, {advice}. To try anyway, set memory.check_fit = false."


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f}" if count >= 1e8 else f"{count / 1e9:.1g}"


def _changes(
    setup: Setup, half: torch.dtype, processes: int, new_adapter: int
) -> Iterator[tuple[str, Setup]]:
    """On the devices at hand. Each adds to those before it, and the mildest come first."""
    is_named = setup.sizes.given_bytes is None
    if setup.shards < processes and not setup.quantize:
        yield 'set distributed.strategy = "fsdp"', replace(setup, shards=processes)
    keys = []

    def changed(key: str, new: Setup) -> tuple[str, Setup]:
        keys.append(key)
        return f"set {' and '.join(keys)}", new

    if setup.vllm_bytes and not setup.vllm_sleeps:
        yield changed("vllm.sleep = true", setup := replace(setup, vllm_sleeps=True))
    if is_named and half.itemsize < setup.dtype.itemsize:
        yield changed('dtype = "auto"', setup := replace(setup, dtype=half))
    if setup.adapter is None:
        yield changed("lora = true", setup := replace(setup, adapter=new_adapter))
    if is_named and setup.quantize != "4bit" and setup.shards == 1:
        yield changed('model.quantize = "4bit"', replace(setup, quantize="4bit"))


def _shardings(setup: Setup, processes: int) -> Iterator[tuple[str, Setup]]:
    served = replace(setup, cached_tokens=0, vllm_bytes=0)
    ways = [("", setup)] + [(' and sampling.engine = "vllm-server"', served)] * (served != setup)
    counts = (2**n for n in range(1, _MOST_DEVICES.bit_length()))
    for count in (n for n in counts if n > setup.shards and n >= processes and not setup.quantize):
        for more, each in ways:
            how = f'run on {count} such devices with distributed.strategy = "fsdp"{more}'
            yield how, replace(each, shards=count)
