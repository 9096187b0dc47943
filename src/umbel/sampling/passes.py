"""Decoding's forward passes. On a CPU, those that repeat an earlier one are played from a tape."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from umbel.model.policy import Policy
from umbel.model.tape import Diverged, Tape
from umbel.sampling.cache import DecodeLayout

_PASSES_BEFORE_TAPING = 5  # with the same rows. Making a tape costs what about that many save


class Passes:
    """For one call of the sampler, within which nothing changes the model."""

    def __init__(self, policy: Policy, layout: DecodeLayout) -> None:
        self._policy, self._layout = policy, layout
        self._may_tape = policy.model.device.type == "cpu" and not _is_hooked(policy.model)
        self._tape: Tape | None = None
        self._rows = self._repeats = 0

    def logits(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        """[rows, 1, vocabulary] from two [rows, 1]."""
        inputs = input_ids, position_ids
        if len(input_ids) != self._rows:  # a tape holds its sizes
            self._rows, self._repeats, self._tape = len(input_ids), 0, None
        self._repeats += 1
        if self._tape:
            return self._played(self._tape, *inputs)
        if self._may_tape and self._repeats > _PASSES_BEFORE_TAPING:
            self._tape = Tape(self._own, inputs)
            return self._tape.first_output
        return self._own(*inputs)

    def _played(self, tape: Tape, *inputs: Tensor) -> Tensor:
        self._layout.rewind()
        with suppress(Diverged):  # as where the model's Python hands tokens to experts
            logits = tape.play(inputs)
            # Work that bypasses torch's Python interface is on no tape, and would show here.
            if self._policy.tape_matched or torch.equal(logits, self._own(*inputs)):
                self._policy.tape_matched = True
                return logits
        self._may_tape, self._tape = False, None
        return self._own(*inputs)

    def _own(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        self._layout.rewind()
        inputs = {"input_ids": input_ids, "position_ids": position_ids}
        return self._policy.logits(inputs, self._layout)


def _is_hooked(model: nn.Module) -> bool:
    """A tape would not call the hooks."""
    module = nn.modules.module
    everywhere = module._global_forward_hooks, module._global_forward_pre_hooks
    return any(everywhere) or any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
