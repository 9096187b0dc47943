"""The sampler that computes each prompt once, and keeps its batch full."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch

from umbel.config.schema import SamplingConfig
from umbel.groups import Group
from umbel.model.packing import Ids, rooted_tokens, shared_length
from umbel.model.policy import Policy
from umbel.model.recording import Recording
from umbel.model.repacking import repacked_linears
from umbel.sampling.cache import Branches, DecodeLayout, Leaves
from umbel.sampling.drafts import Burst, Draft, Drafts
from umbel.sampling.engine import Request
from umbel.sampling.passes import Passes
from umbel.sampling.prefill import Layers, joined, prefill
from umbel.sampling.slots import ROOT, Slots

_PREFILL_TOKENS = 4096  # in one pass, unless a single prompt is longer
_SHORT_ROOT = 128  # tokens that cost less to copy into each branch than to attend to apart


def burst_tokens(device: torch.device) -> int:
    """Tokens between looks at which rows have ended. A CPU loses nothing by looking."""
    return 1 if device.type == "cpu" else 16


class BuiltinEngine:
    def __init__(self, policy: Policy, tokenizer: Any, end_ids: Collection[int], rows: int) -> None:
        self._policy, self._tokenizer, self._end_ids, self._rows = policy, tokenizer, end_ids, rows

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        drafts = Drafts(requests, settings, self._tokenizer, self._end_ids)
        policy, rows = self._policy, min(self._rows, len(drafts.all))
        device, recording = policy.model.device, self._recording(requests, settings)
        slots = Slots(recording, drafts.all) if recording else None
        with (
            torch.inference_mode(),
            repacked_linears(policy.model, policy.wiring, rows),
            recording.listening() if recording else nullcontext(),
        ):
            batch = _Batch(policy, drafts.all, rows, settings.max_tokens, slots)
            while batch.refill():
                burst = drafts.burst(batch.active, burst_tokens(device), device)
                batch.decode(burst)
                drafts.take(burst)
        if slots:
            slots.finish()
        return drafts.groups()

    def _recording(self, requests: Sequence[Request], settings: SamplingConfig) -> Recording | None:
        recording = self._policy.recording if requests[0].trains else None
        if recording:
            prompt_tokens = rooted_tokens([request.prompt.ids for request in requests])
            recording.open(prompt_tokens + sum(r.count for r in requests) * settings.max_tokens)
        return recording


class _Batch:
    """The rows being decoded. A prompt's last token is each of its rows' first input."""

    def __init__(
        self, policy: Policy, drafts: list[Draft], rows: int, max_tokens: int, slots: Slots | None
    ) -> None:
        self.active: list[Draft] = []
        self._policy, self._waiting, self._rows, self._slots = policy, deque(drafts), rows, slots
        self._root_length = shared_length([draft.prompt_ids[:-1] for draft in drafts])
        root = drafts[0].prompt_ids[: self._root_length]
        if slots:
            slots.before_prefill({ROOT: root})
        (self._root,) = prefill(policy, [root], [])
        self._root_apart = self._root if len(root) > _SHORT_ROOT else []
        self._branches, self._leaves = Branches(), Leaves(rows, max_tokens)
        self._passes = Passes(policy, DecodeLayout(self._root_apart, self._branches, self._leaves))

    def refill(self) -> bool:
        """Give the places of finished rows to waiting ones. False when all are done."""
        before = list(self.active)
        self._drop_finished()
        while self._waiting and len(self.active) < self._rows:
            self.active.append(self._waiting.popleft())
        if self.active and self.active != before:
            new = {
                draft.request_number: draft.prompt_ids[self._root_length : -1]
                for draft in self.active
                if draft.request_number not in self._branches
            }
            prefilled = dict(zip(new, self._prefill(new), strict=True))
            self._branches.arrange([draft.request_number for draft in self.active], prefilled)
        return bool(self.active)

    def decode(self, burst: Burst) -> None:
        """Write the burst's tokens, for the active rows."""
        device = self._policy.model.device
        positions = [[len(draft.prompt_ids) + len(draft.ids) - 1] for draft in self.active]
        position_ids = torch.tensor(positions, device=device)
        self._leaves.begin_burst([len(draft.ids) for draft in self.active], device)
        for offset in range(burst.length):
            self._leaves.begin_token()
            if self._slots:
                self._slots.before_token(self.active)
            burst.choose(self._passes.logits(burst.last_ids[:, None], position_ids + offset)[:, 0])

    def _drop_finished(self) -> None:
        """The last live rows move into the gaps, so few rows are copied."""
        live = [row for row, draft in enumerate(self.active) if draft.ending is None]
        gaps = [row for row, draft in enumerate(self.active[: len(live)]) if draft.ending]
        movers = live[len(live) - len(gaps) :]
        tokens = max((len(self.active[row].ids) for row in movers), default=0)
        self._leaves.move(movers, gaps, tokens)
        for gap, mover in zip(gaps, movers, strict=True):
            self.active[gap] = self.active[mover]
        del self.active[len(live) :]

    def _prefill(self, branches: dict[int, Ids]) -> Iterator[Layers]:
        together = max(1, _PREFILL_TOKENS // max([1, *map(len, branches.values())]))
        for start in range(0, len(branches), together):
            some = dict(islice(branches.items(), start, start + together))
            if self._slots:
                self._slots.before_prefill(some)
            for layers in prefill(self._policy, list(some.values()), self._root):
                yield layers if self._root_apart else joined(self._root, layers)
