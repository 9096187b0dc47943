"""Load a config's model and make it ready to compute, for training or for any other command."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from umbel.config import Config
from umbel.data.chat_templates import with_chat_template
from umbel.data.image_files import ImageReader
from umbel.data.image_processor import ImageProcessor, image_token_id
from umbel.data.image_rows import RowImages
from umbel.errors import InputError, either
from umbel.model.causality import require_causal
from umbel.model.hardware import (
    choose_device,
    choose_dtype,
    dtype_name,
    has_native_bfloat16,
    unseen_gpu,
)
from umbel.model.loading import (
    load_named_tokenizer,
    load_policy_model,
    load_processor,
    load_tokenizer,
)
from umbel.model.memory import (
    capacity_bytes,
    forbid_swapping,
    out_of_memory_explained,
    release_memory,
    total_bytes,
)
from umbel.model.network import Network
from umbel.model.policy import Policy
from umbel.model.towers import towers
from umbel.model.vision.tower import Tower
from umbel.runtime.fast_path.candidates import PlanOptions
from umbel.runtime.fast_path.choosing import choose_plan, summary
from umbel.runtime.fast_path.image_trial import why_not_shared
from umbel.runtime.fast_path.trials import PROBE_TEXT, PROBE_TOKENS
from umbel.sampling.engine import Engine
from umbel.sampling.routing import LocalEngine
from umbel.store.checkpoints import Checkpoint
from umbel.store.folder import ADAPTER_CONFIG
from umbel.training.checkpoint_manager import load_weights, stored_shapes
from umbel.training.resuming import has_same_targets


@dataclass(frozen=True)
class LoadedModel:
    network: Network
    policy: Policy
    engine: Engine
    path: str  # fast or plain, and why
    sees: bool = False  # whether the data is known to have images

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
        if parts := towers(model):
            names = dict.fromkeys(re.sub(r"\.\d+\b", ".*", name) for name in parts)
            state = "it trains on text, which does not reach"
            if self.sees and self.policy.tower:
                state = "it also trains" if self.policy.tower.trains else "images pass the frozen"
            text += f"\n{state} {', '.join(names)}"
        if self.network.left_out:
            text += f"\nLoRA leaves out {self.network.left_out}"
        return f"{text}\n{self.path}"


@dataclass(frozen=True)
class Resumed:
    """What loading must know of a checkpoint whose weights come later. Only rank 0 may see it."""

    names: list[str]  # of those weights
    adapter: Any  # PEFT's settings with its targets, if they are to be kept

    @classmethod
    def of(cls, checkpoint: Checkpoint, config: Config, adapter: Any) -> "Resumed":
        names = list(stored_shapes(checkpoint))
        if not config.lora or not has_same_targets(checkpoint, config.lora):
            return cls(names, None)
        from umbel.model.lora import with_targets_of

        return cls(names, with_targets_of(str(checkpoint.path), adapter))


def tokenizer_for(config: Config) -> Any:
    return with_chat_template(
        load_tokenizer(config.model),
        config.data.chat_template,
        lambda name: load_named_tokenizer(name, "data.chat_template"),
    )


def images_for(config: Config, architecture: Any) -> RowImages:
    data, model, processor = config.data, config.model, None
    if (token_id := image_token_id(architecture)) is not None:
        load = partial(load_processor, model)
        processor = ImageProcessor(load, token_id, model.processor_options)
    for key in ("train_vision", "processor_options") if not processor else ():
        if getattr(model, key):
            raise InputError(f"model.{key}: the model reads no images. Remove the key.")
    reader = ImageReader(data.max_image_pixels, data.image_urls)
    return RowImages(processor, reader, data.ignore_columns)


def adapter_for(config: Config, warn: Callable[[str], None]) -> Any:
    """PEFT's settings for `config.lora`, if there is one."""
    if config.lora is None and not config.model.has_adapter:
        return None
    from umbel.model.lora import adapter_settings, note_dropout  # PEFT takes a second to import

    if config.lora is None:
        note_dropout(getattr(config.model.path.active_peft_config, "lora_dropout", 0), warn)
        return None
    return adapter_settings(config.lora, config.model.path, warn)


def load_network(
    config: Config,
    adapter: Any,
    warn: Callable[[str], None],
    stored: Checkpoint | None = None,
    resumed: Resumed | None = None,
    lazily: bool = False,
) -> Network:
    """In the class and with the adapter that the weights in `stored` need, but without them."""

    def names() -> list[str]:
        return resumed.names if resumed else _stored_names(config, stored)

    model = load_policy_model(config.model, config.device, config.dtype, names, warn, lazily)
    network = Network(model)
    with ExitStack() as on_failure:
        on_failure.callback(network.detach)
        if stored and (stored.path / ADAPTER_CONFIG).exists():
            from umbel.model.lora import stored_settings

            network.attach_exactly(stored_settings(str(stored.path), "checkpoint"))
        elif resumed and resumed.adapter:
            network.attach_exactly(resumed.adapter, seed=config.seed)
        elif config.lora:
            network.attach(
                adapter,
                config.lora.start_from,
                config.seed,
                config.uses_vllm,
                config.model.train_vision,
            )
        on_failure.pop_all()
    return network


@contextmanager
def network_for(
    config: Config,
    adapter: Any,
    warn: Callable[[str], None],
    checkpoint: Checkpoint | None = None,
    resumed: Resumed | None = None,
    lazily: bool = False,
) -> Iterator[Network]:
    """With the weights of `checkpoint`, or ready for those of `resumed`. A model object is handed
    back as it came, but for its trained weights."""
    network = load_network(config, adapter, warn, checkpoint, resumed, lazily)
    try:
        with network.text_only(config.model.train_vision):
            if checkpoint:
                load_weights(checkpoint, network)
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
    resumed: Resumed | None = None,
    images: RowImages | None = None,
    **wanted: Any,
) -> Iterator[LoadedModel]:
    """`wanted` are further fields of `PlanOptions`."""
    wanted["episodes"] = bool(config.environments)
    options = PlanOptions(config.sampling, config.execution, config.model.fast_path, **wanted)
    ready = ready_network(config, tokenizer, adapter, warn, checkpoint, options.device, resumed)
    with ready as network:
        plan = choose_plan(network.model, tokenizer, options)
        if not plan.shared_prompts:  # which is causal, and has been compared with the model
            require_causal(network.model)
        model, processor = network.model, images and images.processor
        tower = None
        if images and not towers(model):
            images.refuse()
        elif processor:
            tower = Tower(model, processor, _tower_graph_bytes(config, model.device))
        policy = Policy(model, plan, 1 if config.supervised else config.sampling.temperature, tower)
        engine = LocalEngine(policy, tokenizer, config.sampling, config.memory, warn)
        path, sees = summary(plan, model, options), bool(tower and images and images.has_read)
        if tower:

            def trial() -> str | None:
                why = why_not_shared(policy, tower.processor, tokenizer, config.memory)
                if why and plan.shared_prompts:
                    warn(f"Each completion reads its images by itself, which is slow: {why}.")
                return why

            tower.trial = trial
            if sees and tower.is_shared:
                path += "\nimages are on the fast path: the tower sees each once in a step"
        yield LoadedModel(network, policy, engine, path, sees)


def _tower_graph_bytes(config: Config, device: torch.device) -> int:
    memory = config.memory
    is_short = memory.pack_tokens or memory.gradient_checkpointing is True
    return (
        0 if is_short else (total_bytes() if device.type == "cpu" else capacity_bytes(device)) // 6
    )


@contextmanager
def ready_network(
    config: Config,
    tokenizer: Any,
    adapter: Any,
    warn: Callable[[str], None],
    checkpoint: Checkpoint | None = None,
    device: torch.device | None = None,
    resumed: Resumed | None = None,
) -> Iterator[Network]:
    """Within this, running out of memory is a message. `device` is the one that its shards will
    compute on: it is then loaded lazily."""
    given = adapter, warn, checkpoint, resumed, device is not None
    device = device or device_for(config)
    forbid_swapping(device)
    if config.device == "auto" and device.type == "cpu" and (advice := unseen_gpu()):
        warn(f'{advice}\nTo run on the CPU without this warning, set device = "cpu".')
    with out_of_memory_explained(f"on {device}", _less_memory(config)), ExitStack() as stack:
        network = stack.enter_context(network_for(config, *given))
        if _chose_float16(config, network.model) and _overflows(network.model, tokenizer):
            warn("The model overflows in float16, so it runs in float32, which is much slower.")
            stack.close()
            del network
            release_memory()
            wider = config.model_copy(update={"dtype": "float32"})
            network = stack.enter_context(network_for(wider, *given))
        if network.model.dtype == torch.bfloat16 and not has_native_bfloat16(device):
            faster = dtype_name(choose_dtype("auto", device))
            warn(f"This device emulates bfloat16. Loading in {faster} is much faster.")
        with network.computing():
            yield network


def device_for(config: Config) -> torch.device:
    """Where the model will compute."""
    stays = config.device == "auto" and not isinstance(config.model.path, str)
    return config.model.path.device if stays else choose_device(config.device)


def _stored_names(config: Config, checkpoint: Checkpoint | None) -> list[str]:
    if checkpoint:
        return list(stored_shapes(checkpoint))
    if config.lora and config.lora.start_from:
        from umbel.model.lora import stored_names

        return stored_names(config.lora.start_from)
    return []


def _less_memory(config: Config) -> str:
    is_adapted = config.lora or config.model.has_adapter
    can_quantize = isinstance(config.model.path, str) and config.model.quantize != "4bit"
    return either(
        "stop other programs that use the device",
        not is_adapted and "start a new run with lora = true",
        is_adapted and can_quantize and 'start a new run with model.quantize = "4bit"',
        "use a smaller model",
    )


def _chose_float16(config: Config, model: Any) -> bool:
    is_ours = config.dtype == "auto" and isinstance(config.model.path, str)
    return is_ours and model.dtype == torch.float16


@torch.no_grad()
def _overflows(model: Any, tokenizer: Any) -> bool:
    """Some models that were trained in bf16, such as Gemma 3, have activations beyond fp16."""
    ids = torch.tensor([tokenizer(PROBE_TEXT)["input_ids"][:PROBE_TOKENS]], device=model.device)
    return not model(input_ids=ids, use_cache=False).logits.logsumexp(-1).isfinite().all()
