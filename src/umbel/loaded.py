"""Load a config's model and make it ready to compute, for training or for any other command."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from umbel.config import Config
from umbel.data.chat_templates import with_chat_template
from umbel.folder import ADAPTER_CONFIG
from umbel.model.hardware import dtype_name
from umbel.model.loading import load_model, load_named_tokenizer, load_tokenizer
from umbel.model.network import Network
from umbel.model.policy import Policy
from umbel.planning.candidates import Wishes
from umbel.planning.choosing import choose_plan, summary
from umbel.sampling.engine import Engine
from umbel.sampling.routing import LocalEngine
from umbel.training.checkpoints import Checkpoint
from umbel.training.keeping import load_weights


@dataclass(frozen=True)
class Loaded:
    network: Network
    policy: Policy
    engine: Engine
    path: str  # fast or plain, and why

    @property
    def summary(self) -> str:
        model = self.network.model
        text = (
            f"{model.name_or_path or type(model).__name__}: {model.num_parameters() / 1e6:,.0f}M "
            f"parameters in {dtype_name(model.dtype)} on {model.device}"
        )
        if self.network.adapted:
            adapter = sum(each.numel() for each in self.network.trained().values())
            text += f", {adapter / 1e6:,.2f}M of them the adapter's"
        return f"{text}\n{self.path}"


def tokenizer_for(config: Config) -> Any:
    return with_chat_template(
        load_tokenizer(config.model),
        config.data.chat_template,
        lambda name: load_named_tokenizer(name, "data.chat_template"),
    )


def adapter_for(config: Config, warn: Callable[[str], None]) -> Any:
    """PEFT's settings for `config.lora`, if there is one."""
    if config.lora is None:
        return None
    from umbel.model.lora import adapter_settings  # PEFT takes a second to import

    return adapter_settings(config.lora, config.model.path, warn)


@contextmanager
def network_for(config: Config, adapter: Any, checkpoint: Checkpoint | None) -> Iterator[Network]:
    """A model object is handed back without the adapter that was put on it."""
    network = Network(load_model(config.model, config.device, config.dtype))
    try:
        if checkpoint and (checkpoint.path / ADAPTER_CONFIG).exists():
            from umbel.model.lora import stored_settings

            network.attach(stored_settings(str(checkpoint.path), "checkpoint"))
        elif config.lora:
            network.attach(adapter, config.lora.start_from, config.seed)
        if checkpoint:
            load_weights(checkpoint, network.trained())
        yield network
    finally:
        network.detach()


@contextmanager
def loaded(
    config: Config,
    tokenizer: Any,
    adapter: Any,
    warn: Callable[[str], None],
    checkpoint: Checkpoint | None = None,
    **wanted: Any,
) -> Iterator[Loaded]:
    """`wanted` are further fields of `Wishes`."""
    wishes = Wishes(config.sampling, config.execution, config.model.fast_path, **wanted)
    with network_for(config, adapter, checkpoint) as network, network.computing():
        plan = choose_plan(network.model, tokenizer, wishes)
        policy = Policy(network.model, plan, config.sampling.temperature)
        engine = LocalEngine(policy, tokenizer, config.sampling, config.memory, warn)
        with policy.computing():
            yield Loaded(network, policy, engine, summary(plan, network.model, wishes))
