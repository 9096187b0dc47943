"""Decide at start-up between the fast and the plain path, by trying them on the real model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from umbel.config.schema import SamplingConfig
from umbel.config.training import MemoryConfig
from umbel.groups import Completion, Prompt
from umbel.model import varlen
from umbel.model.attention import UnsupportedModel
from umbel.model.comparison import own_logprobs, require_same_logprobs, require_same_training
from umbel.model.hardware import is_out_of_memory
from umbel.model.limits import obstacle
from umbel.model.loading import end_token_ids
from umbel.model.packing import Member, padded_pack, tree_pack
from umbel.model.policy import Policy
from umbel.model.recording import Recording
from umbel.model.replay import ReplayError
from umbel.native import library
from umbel.sampling.builtin import BuiltinEngine
from umbel.sampling.engine import Engine, Request
from umbel.sampling.plain import PlainEngine
from umbel.sampling.routing import ByLength, Shrinking

_PROBE_TEXT = (
    "The river rose all night, and by morning the low fields lay under water. "
    "We moved the sheep up the hill, counted them twice, and waited for the rain to stop."
)
_PROBE_TOKENS = 12  # the longest sequence in a probe


@dataclass(frozen=True)
class Path:
    engine: Engine
    summary: str  # which path, and why


def sampling_rows(memory: MemoryConfig, device: torch.device) -> int:
    return memory.sampling_rows or (64 if device.type == "cpu" else 128)


def choose_path(
    policy: Policy,
    tokenizer: Any,
    sampling: SamplingConfig,
    memory: MemoryConfig,
    allow_fast: bool,
    warn: Callable[[str], None] = print,
) -> Path:
    """Set `policy` to the fastest path that gives the model's own numbers, and make its engine."""
    model, limit = policy.model, policy.limit
    rows = sampling_rows(memory, model.device)
    end_ids = end_token_ids(model, tokenizer, sampling.end_of_turn)
    builtin = BuiltinEngine(policy, tokenizer, end_ids, rows)
    plain = PlainEngine(model, tokenizer, end_ids, rows)
    members = _probe_members(tokenizer)

    _failure(policy.head.find_linear)  # if this fails, the general head serves
    why_not = obstacle(model.config) if allow_fast else "model.fast_path is false"
    if not why_not and limit.tokens <= max(sampling.max_tokens, _PROBE_TOKENS):
        why_not = f"sequences outgrow {limit.cause} of {limit.tokens} tokens"

    def trial() -> str | None:
        training = _failure(
            lambda: require_same_training(policy, tree_pack(members), "tree attention")
        )
        return training or _failure(lambda: _require_same_sampling(builtin, model, members))

    of_flash, on_cpu = None, model.device.type == "cpu"
    if not why_not and (why_not := trial()):
        if varlen.is_in_use(model.device):
            varlen.distrust(model.device)
            of_flash, why_not = why_not, trial()
        elif on_cpu and not library.why_none(model.dtype):
            with library.suspended():
                of_kernels, why_not = why_not, trial()
            if not why_not:
                library.distrust(model.dtype, f"with them {of_kernels}")
    policy.fast = not why_not
    if why_not:
        halving = _failure(lambda: require_same_training(policy, padded_pack(members), "the head"))
        policy.head.separate = not halving
    if why_not or limit.tokens < math.inf or sampling.engine == "plain":
        plain.pads = not _failure(lambda: _require_same_sampling(plain, model, members))

    def make_engine(rows: int) -> Engine:
        slow = PlainEngine(model, tokenizer, end_ids, rows)
        slow.pads = plain.pads
        if not policy.fast or sampling.engine == "plain":
            return slow
        return ByLength(BuiltinEngine(policy, tokenizer, end_ids, rows), limit.tokens, slow)

    engine = Shrinking(make_engine, rows, policy, warn)
    if why_not:
        if not policy.head.separate:
            why_not += "; its logits are computed whole"
        if not plain.pads and _failure(lambda: _require_same_sampling(plain, model, members)):
            why_not += "; sampling disagrees with its forward pass, so is it a causal model?"
        return Path(engine, f"plain path: {why_not}")

    summary = "fast path: it matches the model's own forward pass and gradient"
    if of_flash:
        summary += f"; attention is portable and slower, as with the flash kernels {of_flash}"
    if on_cpu and (no_kernels := library.why_none(model.dtype)):
        summary += f"; it is slower without its C kernels, as {no_kernels}"
    if limit.tokens < math.inf:
        summary += f"; sequences over {limit.tokens} tokens ({limit.cause}) take the plain path"
    if sampling.engine == "plain":
        summary += "; sampling is plain, as sampling.engine asks"
    return Path(engine, summary)


def start_recording(policy: Policy, tokenizer: Any, most_bytes: float) -> str | None:
    """Have updates replay the sampler's forward pass, if that gives the model's own gradient.
    Otherwise returns why not."""
    if not policy.wiring.layers:
        return "its layers do not map hidden states to hidden states"
    policy.recording = Recording(policy.wiring, policy.model.dtype, math.inf)

    def check() -> None:
        engine = BuiltinEngine(policy, tokenizer, (), 4)
        members = [member for member, _ in _sampled(engine, _probe_members(tokenizer), True)]
        (pack,) = policy.packs(members, 4 * _PROBE_TOKENS)
        require_same_training(policy, pack, "a replayed pass")

    why_not = _failure(check)
    policy.recording = None if why_not else Recording(policy.wiring, policy.model.dtype, most_bytes)
    return why_not


def _failure(check: Callable[[], None]) -> str | None:
    try:
        check()
    except (UnsupportedModel, ReplayError) as error:
        return str(error)
    except Exception as error:  # any model's code may object to inputs that it never expected
        if is_out_of_memory(error):
            raise
        return f"the trial raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None


def _probe_members(tokenizer: Any) -> list[Member]:
    """A root, two branches of different lengths, and leaves of different lengths."""
    ids = tuple(tokenizer(_PROBE_TEXT)["input_ids"])
    first, second = ids[:7], ids[:3] + ids[14:16]
    return [
        Member(0, 0, first, ids[7:12]),
        Member(0, 1, first, ids[20:23]),
        Member(1, 0, second, ids[16:20]),
    ]


def _sampled(
    engine: Engine, members: list[Member], trains: bool = False
) -> list[tuple[Member, Completion]]:
    """A short completion for each of the prompts of `members`, from a group of two."""
    prompts = [Prompt({}, "", "", "", "", ids) for ids in {m.prompt_ids: m for m in members}]
    requests = [Request(prompt, 2, (0,), trains=trains) for prompt in prompts]
    groups = engine.sample(requests, SamplingConfig(max_tokens=4))
    return [
        (Member(number, 0, group.prompt.ids, group.completions[-1].ids), group.completions[-1])
        for number, group in enumerate(groups)
    ]


def _require_same_sampling(engine: Engine, model: Any, members: list[Member]) -> None:
    sampled = _sampled(engine, members)
    found = torch.tensor([logprob for _, each in sampled for logprob in each.sampler_logprobs])
    with torch.no_grad():
        expected = own_logprobs(model, [member for member, _ in sampled], 1.0)
    require_same_logprobs(
        found, expected.cpu(), model, members[0].prompt_ids, "sampling from a shared prompt"
    )
