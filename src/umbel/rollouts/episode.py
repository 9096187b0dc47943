"""One episode: the model's turns go to its tools or environment, and their answers come back."""

import json
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from umbel.data.calls import Call, Reply
from umbel.data.chat import Dialogue
from umbel.environments.instance import EnvironmentFailure, Instance
from umbel.groups import Completion, Ending, EpisodeEnding, Messages, Prompt, Transcript
from umbel.sampling.engine import Turn
from umbel.system.threads import in_background

_LONGEST_TOKEN = 1000  # in characters; a text that cannot fit even so is not worth tokenising


class EpisodeDriver:
    """The engine's `Episode`. It only ever appends to the ids, so each token is trained in the
    context that it was sampled in, whatever the chat template would make of earlier turns."""

    first_turn: Turn

    def __init__(self, instance: Instance, place: str) -> None:
        self.instance, self._place = instance, place
        self._environment = instance.setup.environment
        self.opening = ""
        self.ending: EpisodeEnding | None = None
        self._messages: Messages = []
        self._texts: list[str] = []
        self._calls: list[tuple[str, bool]] = []
        self._rewards: dict[str, float | None] = {}
        self._turns, self._answer = 0, ""
        self._observed_ids: tuple[int, ...] = ()  # those that the model's turn follows

    @property
    def has_failed(self) -> bool:
        return self.ending == "error"

    def reset(self, prompt: Prompt, seed: int) -> None:
        with self.failures_noted():
            self.opening = self.instance.reset(prompt, seed)

    def begin(self, dialogue: Dialogue, shared: int, max_tokens: int) -> None:
        """The first `shared` ids of its prompt are its group's. One that has failed already
        samples a token all the same, so that the others keep their places and random numbers."""
        self.prompt, self._dialogue = dialogue.prompt, dialogue
        self._room = 1 if self.has_failed else max_tokens
        self.first_turn = self._turn(self.prompt.ids[shared:])

    def reply(self, ids: tuple[int, ...], ending: Ending) -> Future[Turn | None]:
        if self.has_failed:
            return in_background(lambda: None, inline=True)
        reply, kind = self._dialogue.read(ids, ending, self._observed_ids), self.instance.setup.kind
        is_answer = not reply.calls and not (kind and kind.steps)
        work = partial(self._reply, reply, ids, ending)
        return in_background(work, is_answer or self.instance.is_inline(reply.calls or "step"))

    def collect_rewards(self) -> None:
        with self.failures_noted():
            self._rewards = {} if self.has_failed else self.instance.rewards()

    def completion(self, sampled: Completion) -> Completion:
        assert self.ending is not None
        transcript = Transcript(
            self._messages,
            self.ending,
            self._turns,
            tuple(self._calls),
            opening_tokens=len(self.first_turn.observation_ids),
            opening=self.opening,
            rewards=self._rewards,
            tools=tuple(self.instance.setup.tools),
            texts=tuple(self._texts),
        )
        # `step` or a final tool may have had the last word on a turn that the budget cut.
        ran_out = sampled.ending == "length" and self._room < 1 and not self.has_failed
        is_cut = self.ending == "max_tokens" or ran_out
        ending: Ending = "length" if is_cut else "eos" if sampled.ending == "eos" else "stop"
        return replace(sampled, text=self._answer, ending=ending, transcript=transcript)

    @contextmanager
    def failures_noted(self) -> Iterator[None]:
        try:
            yield
        except EnvironmentFailure as failure:
            self.ending = "error"
            self._environment.warn_once(
                f"{self._environment.key}, for {self._place}: {failure}\nSuch episodes are not "
                "scored, and are counted in environment_failures.",
                failure.kind,
            )

    def _reply(self, reply: Reply, ids: tuple[int, ...], ending: Ending) -> Turn | None:
        self._messages.append(reply.message)
        self._texts.append(reply.text)
        self._turns, self._room, self._answer = self._turns + 1, self._room - len(ids), reply.text
        with self.failures_noted():
            observed = self._called(reply) if reply.calls else self._stepped(reply, ending)
            if not self.ending:
                return self._next_turn(observed, ids, ending)
        return None

    def _stepped(self, reply: Reply, ending: Ending) -> Messages:
        kind = self.instance.setup.kind
        if not (kind and kind.steps):
            self.ending = "max_tokens" if ending == "length" else "answer"
            return []
        observation, done = self.instance.step(reply.text)
        self.ending = "done" if done else self._limit_reached()
        return [{"role": "user", "content": observation}]

    def _called(self, reply: Reply) -> Messages:
        tools, calls = self.instance.setup.tools, reply.calls
        if any(call.name in tools and tools[call.name].is_only_described for call in calls):
            self._calls += [
                (call.name, bool(call.error) or call.name not in tools) for call in calls
            ]
            self.ending = "answer"  # the calls are the answer, for the rewards to check
            return []
        # An argument is no answer, or a call that was never run could earn a reward.
        self._answer = "" if any(call.error for call in calls) else str(reply.message["content"])
        self.ending = self._limit_reached()
        if self.ending and not any(c.name in self._environment.config.final_tools for c in calls):
            return []
        results = self.instance.call(calls)
        self._calls += [(each.name, each.failed) for each in results]
        observed = [{"role": "tool", "name": each.name, "content": each.text} for each in results]
        if self.instance.is_final(results[-1]):
            self.ending, self._answer = "done", _submitted(calls[len(results) - 1]) or self._answer
            self._messages += observed  # for the rewards; the model does not read them
        return observed

    def _limit_reached(self) -> EpisodeEnding | None:
        if self._turns == self._environment.config.turn_limit:
            return "max_turns"
        return "max_tokens" if self._room < 1 else None

    def _next_turn(self, observed: Messages, ids: tuple[int, ...], ending: Ending) -> Turn | None:
        """An observation is never cut. One that leaves no room for a token ends the episode."""
        if sum(len(each["content"]) for each in observed) <= self._room * _LONGEST_TOKEN:
            if observed[0]["role"] == "tool":
                observation_ids = self._dialogue.after_results(ids, ending, observed)
            else:
                observation_ids = self._dialogue.after_observation(
                    ids, ending, observed[0]["content"]
                )
            if len(observation_ids) < self._room:
                self._messages += observed
                self._room, self._observed_ids = self._room - len(observation_ids), observation_ids
                return self._turn(observation_ids)
        self.ending = "max_tokens"
        return None

    def _turn(self, observation_ids: tuple[int, ...]) -> Turn:
        most = self._environment.config.max_turn_tokens or self._room
        return Turn(observation_ids, min(most, self._room))


def _submitted(call: Call) -> str:
    """A final tool's one argument, or all of them as JSON."""
    values = list(call.arguments.values())
    answer = values[0] if len(values) == 1 else call.arguments or ""
    if isinstance(answer, str):
        return answer
    return json.dumps(answer, ensure_ascii=False, default=str)
