"""How big a micro-batch is, whether its layers are recomputed, and what gives when memory runs
out."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from umbel.config.training import MemoryConfig
from umbel.distributed.replicas import Replicas
from umbel.errors import OutOfMemory, either
from umbel.model.memory import free_bytes, is_out_of_memory, release_memory
from umbel.model.packing import MicroBatch, Sample
from umbel.model.speedups import SpeedupError
from umbel.model.vision.tower import GRAPHS_GIVEN_UP

Result = TypeVar("Result")
_FEWEST_TOKENS, _MOST_TOKENS = 2048, 32768  # off a CPU. Below the first, layers are recomputed


class MicroBatchPlanner:
    def __init__(self, config: MemoryConfig, weights: Replicas) -> None:
        self._config, self._weights, self._policy = config, weights, weights.policy
        self._warn = weights.world.warn
        self._usual_tokens: int | None = 1280 if weights.device.type == "cpu" else None
        self._most_tokens: int | None = None  # set once memory has run out
        self._always_checkpointing = False
        self._largest: MicroBatch | None = None  # of those last cut, by completions, then tokens

    def budget(self, prompt_lengths: Sequence[int], is_precomputed: bool = False) -> int:
        """Tokens per micro-batch. It changes the rounding, so on a CPU free memory has no say in
        it, and elsewhere only once: a checkpoint keeps the number."""
        self._usual_tokens = self._usual_tokens or self._tokens_that_fit()
        # Every micro-batch computes its prompts anew. Keep a prompt to a quarter of it, or to an
        # eighth where only one layer's activations exist at once.
        fewest = (8 if is_precomputed else 4) * max(prompt_lengths, default=0)
        budget = self._config.pack_tokens or max(self._usual_tokens, fewest)
        return min(budget, self._most_tokens or budget)

    def micro_batches(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        is_precomputed = all(map(self._policy.is_precomputed, samples))
        budget = self.budget([len(each.prompt_ids) for each in samples], is_precomputed)
        micro_batches = list(self._policy.micro_batches(samples, budget))
        self._largest = max(
            micro_batches, key=lambda p: (len(p.samples) > 1, p.tokens), default=None
        )
        return micro_batches

    def checkpointing(self, micro_batch: MicroBatch) -> bool:
        """Whether to recompute layers. The gradient is the same either way."""
        if self._always_checkpointing or self._config.gradient_checkpointing != "auto":
            return self._always_checkpointing or self._config.gradient_checkpointing is True
        return micro_batch.tokens * self._token_bytes() > free_bytes(self._weights.device) / 2

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        """Call `attempt`, which must start from scratch, with ever smaller micro-batches until it
        fits."""
        while True:
            try:
                return attempt()
            except SpeedupError as error:
                given_up = self._policy.speedups.give_up()
                self._warn(f"{given_up}, as {error}. Does a reward or a listener change the model?")
                continue
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            if self._weights.sharded:  # the others are waiting in the middle of a pass
                keeps_layers = self._config.gradient_checkpointing is not True
                fix = either(
                    "lower memory.pack_tokens",
                    keeps_layers and "set memory.gradient_checkpointing = true",
                    "use more devices",
                )
                raise OutOfMemory(
                    f"Out of memory under FSDP2, where a pass cannot be redone. {fix}"
                )
            release_memory()  # out here, where the traceback no longer holds the activations
            self._shrink()

    def state_dict(self) -> dict[str, Any]:
        return {
            "device": self._weights.device.type,
            "usual_tokens": self._usual_tokens,
            "most_tokens": self._most_tokens,
            "checkpointing": self._always_checkpointing,
            "asked": self._asked(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["device"] == self._weights.device.type:
            self._usual_tokens = state["usual_tokens"]
            # What running out of memory has taught holds until the user asks for something else.
            if state.get("asked", [None, "auto"]) == self._asked():
                self._most_tokens = state["most_tokens"]
                self._always_checkpointing = state["checkpointing"]

    def _asked(self) -> list[Any]:
        return [self._config.pack_tokens, self._config.gradient_checkpointing]

    def _token_bytes(self) -> int:
        # A layer keeps about 10 vectors of the hidden size and 4 of the MLP's, 3 to 5 times wider.
        hidden = self._policy.model.get_input_embeddings().weight.shape[-1]
        return max(1, len(self._policy.layers)) * 30 * hidden * self._weights.dtype.itemsize

    def _tokens_that_fit(self) -> int:
        """A power of two, in half of what the gradients and the optimizer's state will leave."""
        trained = sum(each.numel() for each in self._weights.trained.values())
        to_come = 12 * trained // (self._weights.world.size if self._weights.sharded else 1)
        tokens = (free_bytes(self._weights.device) - to_come) // 2 // self._token_bytes()
        return 1 << min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS).bit_length() - 1

    def _shrink(self) -> None:
        largest, self._largest = self._largest, None  # an attempt may fail before it cuts any
        if self._policy.tower and self._policy.tower.give_up_graphs():
            self._warn(f"Out of memory. {GRAPHS_GIVEN_UP}")
        elif largest and largest.is_precomputed and (given_up := self._policy.speedups.give_up()):
            self._warn(f"Out of memory. {given_up}.")
        elif largest and len(largest.samples) > 1:
            self._most_tokens = largest.tokens // 2
            self._warn(
                f"Out of memory. Going on with micro-batches of {self._most_tokens:,} tokens."
            )
        elif not self._always_checkpointing and self._config.gradient_checkpointing is not True:
            self._always_checkpointing = True
            self._warn("Out of memory. Going on with gradient checkpointing.")
        else:
            fix = either(
                "lower sampling.max_tokens or data.max_prompt_tokens",
                not self._weights.network.adapted and "start a new run with lora = true",
                "use a smaller model",
            )
            raise OutOfMemory(
                f"Out of memory, even for one completion with gradient checkpointing. {fix}"
            )
