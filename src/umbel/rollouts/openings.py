"""The prompts that episodes begin with: with their tools, and with what `reset` adds."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix

from umbel.data.chat import Chat, Dialogue
from umbel.data.encoding import Encoder
from umbel.environments.instance import EnvironmentFailure
from umbel.environments.loading import Environment, Environments, Setup
from umbel.errors import InputError
from umbel.groups import Prompt
from umbel.rollouts.episode import EpisodeDriver


class Openings:
    def __init__(self, environments: Environments, encoder: Encoder, context: int | None) -> None:
        """`context` is how many tokens the model takes in all, if it says."""
        self.environments, self._context = environments, context
        self._tried: set[str] = set()
        self._plain_chat = Chat(encoder)
        self._chats = {
            key: Chat(encoder, each.config.tool_format, each.config.describe_tools)
            for key, each in environments.by_key.items()
        }

    def prepare(self, prompt: Prompt, environment: Environment | None) -> Prompt:
        """`prompt` with its row's tools, before any `reset`."""
        if not environment or not (setup := environment.setup(prompt.row, prompt.place)):
            return prompt
        dialogue = self._chats[environment.key].begin(prompt, setup.schemas)
        if environment.key not in self._tried:  # a template that refuses observations says so now
            turn = dialogue.prompt.ids[-1:]
            if setup.tools:
                dialogue.after_results(turn, "stop", [{"name": min(setup.tools), "content": "."}])
            if setup.kind and setup.kind.steps:
                dialogue.after_observation(turn, "stop", ".")
            self._tried.add(environment.key)
        return replace(dialogue.prompt, environment=environment.key)

    def chat_for(self, prompt: Prompt) -> Chat:
        return self._chats.get(prompt.environment or "", self._plain_chat)

    def setup(self, prompt: Prompt) -> Setup | None:
        environment = self.environments.by_key.get(prompt.environment or "")
        return environment.setup(prompt.row, prompt.place) if environment else None

    def begin(self, prompt: Prompt, episodes: Sequence[EpisodeDriver], max_tokens: int) -> Prompt:
        """Give a group's episodes, once reset, their own prompts. Returns what those share."""
        chat, dialogues = self._chats[prompt.environment or ""], dict[str, Dialogue]()
        for episode in (each for each in episodes if not each.has_failed):
            with episode.failures_noted():
                if (opening := episode.opening) not in dialogues:
                    dialogue = chat.begin(prompt, prompt.tools, opening or None)
                    self._require_room(dialogue.prompt, max_tokens)
                    dialogues[opening] = dialogue
        dialogues = dialogues or {"": chat.begin(prompt, prompt.tools)}
        prompts = [each.prompt for each in dialogues.values()]
        if not (shared := tuple(commonprefix([each.ids for each in prompts]))):  # noqa: RUF071
            raise InputError(
                f"{prompt.place}: the prompts that `reset` makes for one group share not even a "
                "first token. Begin them with the same words, as with data.system."
            )
        for episode in episodes:
            dialogue = dialogues.get(episode.opening) or next(iter(dialogues.values()))
            episode.opening = episode.opening if len(prompts) > 1 else ""  # or it is the group's
            episode.begin(dialogue, len(shared), max_tokens)
        if len(prompts) == 1:
            return prompts[0]
        text = commonprefix([each.text for each in prompts])  # noqa: RUF071
        return replace(prompt, text=text, ids=shared)

    def _require_room(self, prompt: Prompt, max_tokens: int) -> None:
        if self._context and len(prompt.ids) + max_tokens > self._context:
            raise EnvironmentFailure(
                "`reset`",
                f"makes a prompt of {len(prompt.ids)} tokens, but with sampling.max_tokens = "
                f"{max_tokens} it must fit in {self._context}. Shorten it, or lower that key.",
            )
