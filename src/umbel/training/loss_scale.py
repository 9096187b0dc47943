"""In fp16 small gradients vanish, unless the loss is scaled up first."""

from typing import Any

import torch

_FIRST, _LARGEST = 2.0**14, 2.0**20
_GOOD_BEFORE_DOUBLING = 25  # updates. A run has hundreds, and an overflow costs only a repeat


class LossScale:
    def __init__(self, dtype: torch.dtype) -> None:
        self._is_used = dtype == torch.float16
        self.value = self._last_good = _FIRST if self._is_used else 1.0
        self._good_in_a_row = 0

    def wants_repeat(self, is_finite: bool) -> bool:
        """Tell it how a gradient at `value` came out. True asks for the same at a lower one."""
        if not self._is_used:
            return False
        self._good_in_a_row = self._good_in_a_row + 1 if is_finite else 0
        if not is_finite and self.value > 1:
            self.value = max(self.value / 4, 1.0)
            return True
        if is_finite:  # otherwise the scale was not the cause, and goes back
            self._last_good = self.value
        doubles = is_finite and self._good_in_a_row % _GOOD_BEFORE_DOUBLING == 0
        self.value = self._last_good = min(self._last_good * (1 + doubles), _LARGEST)
        return False

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scale": self.value,
            "good_updates": self._good_in_a_row if self._is_used else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        was_used = state["loss_scale"] > 1 or state.get("good_updates") is not None
        if self._is_used and was_used:
            self.value = self._last_good = state["loss_scale"]
            self._good_in_a_row = state.get("good_updates") or 0
