"""Check that vLLM samples from the weights that it was given.

It writes a few tokens from a fixed prompt and seed, and the trainer scores them. A gap shows wrong
weights. But a small update hides in the rounding, so vLLM's own numbers must also change once the
trainer's have.
"""

from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from umbel.errors import InputError, TrainingError
from umbel.model.packing import Sample
from umbel.model.policy import Policy
from umbel.model.trie import shared_length
from umbel.sampling.vllm.backend import Job, VllmOutput

_TEXT = "The river rose all night, and by morning"
_TEMPERATURE = 0.8  # not 1, so that log-probs from before the temperature stand out
_UNMISSABLE_CHANGE = 0.03


class Probe:
    def __init__(self, policy: Policy, tokenizer: Any, max_gap: float) -> None:
        self._policy, self._max_gap = policy, max_gap
        self._ids = tuple(tokenizer(_TEXT)["input_ids"])
        # By process and vLLM: what vLLM last wrote anew, and what the trainer made of it then.
        self._last: dict[Hashable, tuple[Sequence[VllmOutput], Tensor]] = {}

    def job(self, unfiltered: dict[str, Any]) -> Job:
        own = {"n": 8, "max_tokens": 6, "temperature": _TEMPERATURE, "seed": 0, "ignore_eos": True}
        return self._ids, unfiltered | own

    def verify(self, rank: int, name: str, written: Sequence[VllmOutput]) -> None:
        theirs = torch.tensor([logprob for each in written for logprob in each.logprobs])
        ours = self._logprobs(written, _TEMPERATURE)
        gap, last = (ours - theirs).abs().mean().item(), self._last.get((rank, name))
        if last is None and (self._logprobs(written, 1.0) - theirs).abs().mean() < gap / 2:
            raise InputError(
                "vLLM's log-probs leave out the temperature. Start it with --logprobs-mode "
                "processed_logprobs."
            )
        if not gap <= self._max_gap:
            where = f" at {name}" if name else ""
            raise (TrainingError if last else InputError)(
                f"vLLM{where} does not sample from the trainer's weights: its log-probs are off "
                f"by {gap:.2f} a token. Start it afresh, on the same model and revision. If it "
                "only rounds differently, raise vllm.max_gap."
            )
        if last is None or last[0] != written:
            self._last[rank, name] = written, ours
        elif (ours - last[1]).abs().mean() > _UNMISSABLE_CHANGE:
            raise TrainingError(
                "vLLM accepted the new weights, but still samples from old ones. Look at its log "
                "for weights that it did not load, and start it afresh with one API server."
            )

    def verify_unchanged(self, before: Sequence[VllmOutput], now: Sequence[VllmOutput]) -> None:
        """For when the trainer's weights have moved on. The same seed gives the same tokens, or
        nearly, if vLLM's have not."""
        gaps = [
            abs(old.logprobs[number] - new.logprobs[number])
            for old, new in zip(before, now, strict=True)
            for number in range(shared_length([tuple(old.ids), tuple(new.ids)]))
        ]
        if not gaps or not fmean(gaps) <= self._max_gap:
            raise TrainingError(
                "vLLM's weights changed while it played a step's episodes, as when a server "
                "restarts. Run the same command with --resume."
            )

    def _logprobs(self, written: Sequence[VllmOutput], temperature: float) -> Tensor:
        samples = [Sample(0, n, self._ids, tuple(each.ids)) for n, each in enumerate(written)]
        return torch.cat(self._policy.logprobs(samples, temperature)).cpu()
