"""The engine that hands vLLM the current weights and takes token ids back."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from umbel.config import Config
from umbel.config.schema import SamplingConfig
from umbel.distributed.replicas import Replicas
from umbel.groups import Group
from umbel.model.loading import end_token_ids
from umbel.model.memory import release_memory
from umbel.sampling.engine import Engine, Item, Request, Result, SharedEngine
from umbel.sampling.turn_by_turn import TurnByTurn
from umbel.sampling.vllm.backend import Backend, VllmOutput, Weights
from umbel.sampling.vllm.choosing import (
    drivers,
    make_backend,
    may_transfer,
    require_seen_folder,
    weights_folder,
)
from umbel.sampling.vllm.jobs import UNFILTERED, JobEngine
from umbel.sampling.vllm.probe import Probe
from umbel.sampling.vllm.publishing import Publisher
from umbel.sampling.vllm.transfer_trial import why_not_transferred

_Probed = tuple[str, list[VllmOutput]]  # by which vLLM, and what it wrote


class VllmEngine:
    def __init__(
        self,
        config: Config,
        weights: Replicas,
        tokenizer: Any,
        version: Callable[[], int],
        folder: Path,
        run_id: str,
    ) -> None:
        """`version` changes whenever the weights do."""
        world, network = weights.world, weights.network
        self._world, self._tokenizer, self._version = world, tokenizer, version
        self._end_ids = end_token_ids(network.model, tokenizer, config.sampling.end_of_turn)
        self._images = weights.policy.tower.processor if weights.policy.tower else None
        self._drivers, prefix = drivers(config, world), f".umbel-{run_id}-"
        adapter = network.adapted and network.adapted.active_peft_config
        transfers = may_transfer(config, weights.device, world.size)
        given = config, adapter, weights.device, weights.dtype, prefix, world.warn, transfers
        backend = make_backend(*given)
        self._backend = backend if world.rank in self._drivers else None
        # A server that restarts needs the weights again, when they may have moved or be in shards.
        is_served = config.sampling.engine == "vllm-server"
        copies = is_served and bool(weights.sharded or config.sampling.lag)
        self._publisher = Publisher(weights, weights_folder(config, folder), prefix, copies)
        self._publisher.transfers, self._gathers = transfers, weights.sharded and not is_served
        self._require_folder = lambda: require_seen_folder(config, world, folder)
        usual_gap = 0.5 if getattr(network.model, "is_quantized", False) else 0.1
        self._probe = Probe(weights.policy, tokenizer, config.vllm.max_gap or usual_gap)
        self._sleeps = config.vllm.sleep and config.sampling.engine == "vllm"
        self._published: tuple[int, Weights] | None = None
        if config.sampling.filters:
            world.warn(
                f"With sampling.{config.sampling.filters[0]}, vLLM reports log-probs from after "
                "the filter, so the importance correction is off."
            )

    def start(self) -> None:
        self._make_room()
        self._world.together(self._backend.start if self._backend else lambda: None)
        if self._publisher.transfers:
            self._try_transfer()

    def _try_transfer(self) -> None:
        world, backend, publisher = self._world, self._backend, self._publisher
        if why := why_not_transferred(
            world, backend.receivers if backend else (), publisher.pieces()
        ):
            publisher.transfers = False
            world.warn(f"New weights reach vLLM through {publisher.folder}, which is slower. {why}")
            self._require_folder()
            world.together(backend.stop_transfers if backend else lambda: None)

    def close(self) -> None:
        if self._backend:
            self._backend.close()
        if self._world.is_main:
            self._publisher.clear()

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        found = self.shared_out(
            requests,
            [request.count for request in requests],
            lambda own, mine: [group.completions for group in own.sample(mine, settings)],
        )
        return [Group(request.prompt, each) for request, each in zip(requests, found, strict=True)]

    def shared_out(
        self,
        items: Sequence[Item],
        costs: Sequence[int],
        work: Callable[[Engine, list[Item]], list[Result]],
    ) -> list[Result]:
        weights = self._publish()
        owners = [self._drivers[hand] for hand in self._world.balanced(costs, len(self._drivers))]
        mine = [item for item, to in zip(items, owners, strict=True) if to == self._world.rank]

        def drive() -> tuple[list[Result], list[_Probed]]:
            if not self._backend:
                return [], []
            jobs = JobEngine(self._backend, self._tokenizer, self._end_ids, self._images)
            own = _Rounds(self._backend, weights, self._probe, jobs)
            results = work(own, mine) if mine else []
            if not own.probed:  # even with nothing to sample, it must go to sleep
                own.round(lambda: None)
            return results, own.probed

        if self._sleeps:
            self._make_room()
        if self._gathers and weights.pieces and (backend := self._backend):  # which all then have
            self._world.together(lambda: backend.load(weights))
        found = self._world.together(drive)
        for rank in self._drivers:
            for name, written in found[rank][1]:
                self._probe.verify(rank, name, written)
        shares = [iter(results) for results, _ in found]
        return [next(shares[owner]) for owner in owners]

    def synced(self) -> SharedEngine:
        """Give vLLM today's weights. Rank 0 can then sample from them by itself with the engine
        that this returns, while the trainer's move on."""
        weights, backend, job = self._publish(), self._backend, self._probe.job(UNFILTERED)

        def load() -> dict[str, list[VllmOutput]]:
            assert backend
            backend.load(weights)
            return backend.probe(job)

        probed = self._world.on_main(load)
        for name, written in probed.items():
            self._probe.verify(0, name, written)

        def sample(requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
            assert backend
            jobs = JobEngine(backend, self._tokenizer, self._end_ids, self._images)
            groups = TurnByTurn(jobs).sample(requests, settings)
            again = backend.probe(job) if any(request.episodes for request in requests) else {}
            for name in again.keys() & probed.keys():
                self._probe.verify_unchanged(probed[name], again[name])
            return groups

        return _Alone(sample)

    def _publish(self) -> Weights:
        if not self._published or self._published[0] != self._version():
            self._published = self._version(), self._publisher.publish()
        return self._published[1]

    def _make_room(self) -> None:
        """torch keeps what it has freed, and vLLM is another process. Every process must have let
        go before any vLLM takes its share."""
        self._world.together(release_memory)


class _Alone:
    def __init__(self, sample: Callable[[Sequence[Request], SamplingConfig], list[Group]]) -> None:
        self._sample = sample

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        return self._sample(requests, settings)

    def shared_out(
        self,
        items: Sequence[Item],
        costs: Sequence[int],
        work: Callable[[Engine, list[Item]], list[Result]],
    ) -> list[Result]:
        return work(self, [*items])


class _Rounds:
    """One process's engine. An episode's turns are all in one round, so vLLM's prefix cache has
    what came before each."""

    def __init__(
        self,
        backend: Backend,
        weights: Weights,
        probe: Probe,
        jobs: JobEngine,
    ) -> None:
        self._backend, self._weights, self._probe = backend, weights, probe.job(UNFILTERED)
        self._engine = TurnByTurn(jobs)
        self.probed: list[_Probed] = []  # for all processes to verify together

    def sample(self, requests: Sequence[Request], settings: SamplingConfig) -> list[Group]:
        def sample() -> list[Group]:
            groups = self._engine.sample(requests, settings)
            if any(request.episodes for request in requests):
                # A server may have restarted while tools ran, unnoticed and with its old weights.
                self.probed += self._backend.probe(self._probe).items()
            return groups

        return self.round(sample)

    def round(self, work: Callable[[], Result]) -> Result:
        self._backend.load(self._weights)
        self.probed += self._backend.probe(self._probe).items()
        result = work()
        self._backend.rest()
        return result
