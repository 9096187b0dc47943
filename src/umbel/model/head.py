"""Run a causal model in two halves, so that logits exist for only a few tokens at a time.

Models scale and cap their logits in their own ways. So the second half is the model's own forward
pass, with its decoder replaced by a stub that hands back the hidden states.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from umbel.model.forwards import forwards_replaced
from umbel.model.linear_head import linear_logprobs
from umbel.model.plan import ExecutionPlan

_LOGITS_AT_ONCE = 2**24  # 64 MB in fp32
_FEWEST_TOKENS = 128  # a smaller chunk would spend its time reading the head's weights


class Head:
    def __init__(self, model: Any, plan: ExecutionPlan) -> None:
        """Without the plan's `chunked_head`, "hidden states" are the model's logits."""
        self._model, self._decoder, self._plan = model, decoder_of(model), plan
        self._output_type: Any = None
        vocabulary = model.config.get_text_config().vocab_size
        self.chunk_tokens = max(_FEWEST_TOKENS, _LOGITS_AT_ONCE // vocabulary)

    def hidden_states(self, **inputs: Any) -> Tensor:
        """What the decoder makes of `inputs`: [rows, width, hidden]."""
        if not self._plan.chunked_head:
            return self._model(**inputs, use_cache=False).logits
        decode, caught = self._decoder.forward, []

        def catch(*args: Any, **kwargs: Any) -> Any:
            output = decode(*args, **kwargs)
            caught.append(output.last_hidden_state)
            self._output_type, width = type(output), caught[0].shape[2]
            return self._output_type(last_hidden_state=caught[0].new_zeros(1, 1, width))

        with forwards_replaced({self._decoder: catch}):
            self._model(**inputs, use_cache=False)
        return caught[0]

    def logprobs(
        self, hidden: Tensor, target_ids: Tensor, temperature: float, with_entropy: bool = False
    ) -> Tensor:
        """As `Policy.forward` returns them. hidden: [tokens, hidden]; target_ids: [tokens]."""
        if self._plan.linear_head and not with_entropy:
            weight, library = self._model.get_output_embeddings().weight, self._plan.library(hidden)
            return linear_logprobs(hidden, weight, target_ids, temperature, library)
        count = -(-len(hidden) // self.chunk_tokens)
        *early, last = zip(hidden.tensor_split(count), target_ids.tensor_split(count), strict=True)
        # The backward pass meets the last chunk first, so it alone is kept and not recomputed.
        compute = partial(self._chunk, temperature=temperature, with_entropy=with_entropy)
        chunks = [
            checkpoint(compute, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in early
        ]
        return torch.cat([*chunks, compute(*last)], -1)

    @torch.no_grad()
    def is_linear(self) -> bool:
        """Whether the output layer's product is all there is to the logits."""
        layer = self._model.get_output_embeddings()
        if type(layer) is not nn.Linear or layer.bias is not None:
            return False
        ids = torch.zeros(1, 2, dtype=torch.long, device=self._model.device)
        hidden = self.hidden_states(input_ids=ids)[0] + 1
        # Logits that no scale, cap or mask would leave alone.
        extreme = torch.linspace(-1e4, 1e4, 2 * layer.out_features).to(hidden).view(1, 2, -1)
        given: list[Tensor] = []

        def stand_in(inputs: Tensor) -> Tensor:
            given.append(inputs)
            return extreme.clone()

        with forwards_replaced({layer: stand_in}):
            logits = self._logits(hidden)
        return torch.equal(logits.float(), extreme[0].float()) and torch.equal(given[0][0], hidden)

    def _chunk(
        self, hidden: Tensor, target_ids: Tensor, temperature: float, with_entropy: bool
    ) -> Tensor:
        logprobs = tempered_logprobs(self._logits(hidden), temperature)  # [tokens, vocabulary]
        chosen = logprobs.gather(1, target_ids[:, None])[:, 0]
        if not with_entropy:
            return chosen
        finite = logprobs.clamp(min=-1e4)  # an impossible token would give 0 * -inf
        return torch.stack([chosen, -(finite.exp() * finite).sum(1)])

    def _logits(self, hidden: Tensor) -> Tensor:
        if not self._plan.chunked_head:
            return hidden
        output = self._output_type(last_hidden_state=hidden[None])
        unread_ids = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        with forwards_replaced({self._decoder: lambda *_, **__: output}):
            return self._model(input_ids=unread_ids, use_cache=False).logits.squeeze(0)


def decoder_of(model: Any) -> Any:
    """transformers gives the model itself if it finds no decoder, as in Llama 4."""
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder) if hasattr(decoder, "lm_head") else decoder


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """The policy's distribution, for sampler and trainer alike: fp32, over the whole vocabulary."""
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)
