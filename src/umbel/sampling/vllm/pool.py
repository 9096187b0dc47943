"""Several vLLM servers as one. A group stays on one of them, whose cache has its prompt."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from umbel.errors import TrainingError
from umbel.sampling.vllm.backend import GROUP, Interrupted, Job, VllmOutput, Weights
from umbel.sampling.vllm.server import Server
from umbel.system.threads import in_background

_MOST_OUTAGES = 3  # of all servers at once, in one call


class ServerPool:
    def __init__(
        self, servers: Sequence[Server], wait_seconds: float, warn: Callable[[str], None]
    ) -> None:
        self._servers, self._wait_seconds, self._warn = servers, wait_seconds, warn
        self._lost: set[Server] = set()

    @property
    def receivers(self) -> Sequence[Server]:
        return self._servers

    def stop_transfers(self) -> None:
        for server in self._servers:
            server.stop_transfers()

    def start(self) -> None:
        for server in self._servers:
            server.start()

    def load(self, weights: Weights) -> None:
        self._take_back()
        for server in self._servers:
            server.load(weights)

    def probe(self, job: Job) -> dict[str, list[VllmOutput]]:
        outages = 0
        while not (found := self._ask({server: [job] for server in self._live(outages)})):
            outages += 1
        return {server.url: written for server, (written,) in found.items()}

    def generate(self, jobs: list[Job]) -> list[list[VllmOutput]]:
        """What a server that is lost had been asked goes to the others."""
        done: dict[int, list[VllmOutput]] = {}
        outages = 0
        while left := [number for number in range(len(jobs)) if number not in done]:
            outages += len(self._lost) == len(self._servers)
            live, shares = self._live(outages), defaultdict[Server, list[int]](list)
            for number in left:
                shares[live[jobs[number][1].get(GROUP, 0) % len(live)]].append(number)
            found = self._ask({server: [jobs[n] for n in own] for server, own in shares.items()})
            for server, written in found.items():
                done |= zip(shares[server], written, strict=True)
        return [done[number] for number in range(len(jobs))]

    def rest(self) -> None:
        """Servers have devices of their own."""

    def close(self) -> None:
        for server in self._servers:
            server.close()

    def _ask(self, shares: dict[Server, list[Job]]) -> dict[Server, list[list[VllmOutput]]]:
        """Side by side. Those that do not answer are left out, and are lost."""
        asked = {s: in_background(partial(s.generate_once, jobs)) for s, jobs in shares.items()}
        found = {}
        for server, future in asked.items():
            try:
                found[server] = future.result()
            except (Interrupted, TrainingError) as error:
                self._lost.add(server)
                self._warn(
                    f"The vLLM server at {server.url} went away ({error}). The others take its "
                    "groups until it is back."
                )
        return found

    def _live(self, outages: int) -> list[Server]:
        """Waits for one if all are lost."""
        deadline = time.monotonic() + self._wait_seconds
        while not (live := [server for server in self._servers if server not in self._lost]):
            if outages <= _MOST_OUTAGES and self._take_back():
                continue
            if outages > _MOST_OUTAGES or time.monotonic() >= deadline:
                raise TrainingError(
                    "All the vLLM servers keep failing, or stay away for longer than "
                    "vllm.wait_seconds. Look at their logs. Each must be able to read vllm.folder."
                )
            time.sleep(1)
        return live

    def _take_back(self) -> bool:
        before = len(self._lost)
        for server in (each for each in self._servers if each in self._lost):
            with suppress(Interrupted, TrainingError):
                server.rejoin()
                self._lost.remove(server)
                self._warn(f"The vLLM server at {server.url} is back.")
        return len(self._lost) < before
