"""The state behind a script's `GRPOTrainer`: umbel's config, the model, and the current run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from umbel.compat.config_classes import changed
from umbel.compat.keys import Keys
from umbel.compat.translation import OpenedConfig, Translation
from umbel.compat.trl import adapters, rewards, saving
from umbel.compat.trl.arguments import translate_arguments
from umbel.compat.trl.fields import ARGUMENTS
from umbel.compat.trl.generation import Generation
from umbel.compat.trl.rollout_func import RolloutFunc
from umbel.compat.trl.strategies import evaluation_strategy
from umbel.config.overrides import merge
from umbel.config.table import as_list
from umbel.data.image_processor import image_token_id
from umbel.data.image_rows import COLUMNS
from umbel.distributed.launch import is_rank_zero, launched_processes
from umbel.errors import InputError, brief
from umbel.model.loading import load_architecture, load_model, load_processor
from umbel.model.network import Network
from umbel.monitoring.listener import Control
from umbel.runtime.loaded import adapter_for, tokenizer_for
from umbel.store.folder import ADAPTER_CONFIG, FINAL

_SAME_NAMES = (
    "beta temperature top_p top_k min_p repetition_penalty num_generations num_generations_eval "
    "num_iterations max_prompt_length max_completion_length epsilon_high loss_type scale_rewards "
    "importance_sampling_level mask_truncated_completions top_entropy_quantile shuffle_dataset "
    "chat_template_kwargs use_vllm log_completions reward_weights max_tool_calling_iterations"
)
# TRL's trainer copies these arguments, and then reads its copies. The attribute: the argument.
_COPIED = {name: name for name in _SAME_NAMES.split()} | {"epsilon_low": "epsilon"}
_INPUTS = "train_dataset", "eval_dataset", "processing_class", "rollout_func", "environment_factory"


class Job:
    def __init__(
        self, trainer: Any, model: Any, peft_config: Any, bits: Any, keys: Mapping[str, Any]
    ) -> None:
        self._trainer, self._keys = trainer, dict(keys)
        self.has_images = False
        if peft_config is not None and not isinstance(model, str | os.PathLike):
            import peft

            set_seed(int(trainer.args.seed))
            model, peft_config = peft.get_peft_model(model, peft_config), None  # in place, as TRL
        self._source = os.fspath(model) if isinstance(model, os.PathLike) else model
        self._quantize = bits and adapters.bits(bits)
        self._lora = None if peft_config is None else adapters.lora_table(peft_config)
        self._loaded: Any = None  # the trained weights of a model that was given by name
        self.running: Control | None = None
        self.generation: Generation | None = None  # while the script's `rollout_func` runs
        self.ending: Any = None  # the run's model, while callbacks hear that it has finished
        self.trained: Path | None = None  # the run whose `final/` is the trainer's model
        self.is_finished = False
        self.is_replaced = False  # whether the script has since put another model in its place
        self._configs: dict[str, dict[str, Any]] = {}  # the trained model's, as it was handed out
        self.card: dict[str, Any] = {}  # what the script has given for the model card
        self._rounds: dict[str, int] = {}  # how many runs it has finished, by output_dir
        copies = {name: getattr(trainer.args, key) for name, key in _COPIED.items()}
        copies["reward_weights"] = _weights(copies["reward_weights"], len(trainer.reward_funcs))
        copies["epsilon_high"] = copies["epsilon_high"] or copies["epsilon_low"]
        copies["num_generations_eval"] = copies["num_generations_eval"] or copies["num_generations"]
        vars(trainer).update(copies)
        self._copies = self.settings()

    def settings(self) -> dict[str, Any]:
        """The trainer's attributes that decide a run, in a form that can be compared later."""
        found = {name: getattr(self._trainer, name) for name in _COPIED}
        found["reward_weights"] = list(map(float, found["reward_weights"]))
        found |= {name: list(getattr(self._trainer, name)) for name in ("reward_funcs", "tools")}
        return found | {name: id(getattr(self._trainer, name)) for name in _INPUTS}

    def open(
        self, keys: Mapping[str, Any] | None = None, held_out: Any = None, to_train: bool = False
    ) -> OpenedConfig:
        """Translated anew each time, as scripts change `args` and the trainer after making it."""
        trainer, now = self._trainer, self.settings()
        arguments = changed(trainer.args, ARGUMENTS)
        arguments |= {key: now[n] for n, key in _COPIED.items() if now[n] != self._copies[n]}
        if self.trained or not to_train:  # resuming applies to the first train() only
            arguments.pop("resume_from_checkpoint", None)
        out = Translation("TRL", "GRPOConfig", launched_processes())
        given = Keys(arguments, ARGUMENTS, out)
        path, bits, lora = self._source, self._quantize, self._lora
        if self.running:
            path, bits, lora = self.running.model, None, None
        model = {"path": path, "tokenizer": trainer.processing_class, "quantize": bits}
        model["train_vision"] = self.has_images or None  # as TRL does
        no_rows: Any = None if trainer.environment_factory else []
        out.settings |= {
            "model": {key: value for key, value in model.items() if value is not None},
            "data": {"train": no_rows if trainer.train_dataset is None else trainer.train_dataset},
            "rewards": _reward_entries(trainer),
            "lora": lora and {key: value for key, value in lora.items() if value},
        }
        if held_out is None and evaluation_strategy(given) != "no":
            held_out = trainer.eval_dataset
            if held_out is None:
                raise given.error("eval_strategy", "there is no eval_dataset. Pass one.")
        if isinstance(held_out, Mapping):
            held_out = [{"path": rows, "name": str(name)} for name, rows in held_out.items()]
        out.set("data.eval", held_out)
        translate_arguments(given, out)
        out.set("environment", self._environment(given))
        out.set("logging.share_wandb", True)  # the script may log there too
        if given["multi_objective_aggregation"] == "normalize_then_sum":
            out.settings["rewards"] += _normalised_rewards_of(trainer.environment_factory)
        if number := self._rounds.get(output := out.settings["output"]):
            out.set("output", str(Path(output, f"round-{number + 1}")))
            out.notes.append(f"It has trained before, so this run is in {out.settings['output']}.")
        opened = out.open(keys=merge(self._own_keys(), keys or {}))
        self._updates = opened.config.objective.updates_per_step
        return opened

    def processing_class(self) -> Any:
        """The processor if the model is to read images, and else the tokenizer."""
        config, rows = self.open().config, self._trainer.train_dataset
        first = rows[0] if isinstance(rows, list) and rows else {}
        columns = {*(getattr(rows, "column_names", None) or first)} - {*config.data.ignore_columns}
        if not columns.isdisjoint(COLUMNS):
            self.has_images = image_token_id(load_architecture(config.model)) is not None
        return load_processor(config.model) if self.has_images else tokenizer_for(config)

    @property
    def output(self) -> Path:
        """Where the script keeps its own files."""
        given = self._own_keys().get("output") or self._trainer.args.output_dir
        return Path(given or "trainer_output").expanduser()

    @property
    def model_in_memory(self) -> Any:
        """`None` if it would have to be loaded."""
        if self.generation:
            return self.generation.model
        if self.running:
            return self.running.model
        if self.ending is not None:
            return self.ending
        return self._loaded if isinstance(self._source, str) else self._source

    def model(self) -> Any:
        if self.model_in_memory is None:
            config = self.open(self.trained_keys()).config
            network = Network(load_model(config.model, config.device, config.dtype))
            if lora := config.lora:
                network.attach(adapter_for(config, lambda _: None), lora.start_from, config.seed)
                if lora.dropout:  # recorded as PEFT would, so that the run says it has no effect
                    network.adapted.active_peft_config.lora_dropout = lora.dropout
            self._loaded = network.adapted or network.model
            self._configs = saving.configs_of(self._loaded)
            if self.trained is None:  # the script may change it, so it is the one to train
                self._take(self._loaded)
        return self.model_in_memory

    def replace_model(self, model: Any) -> None:
        if model is self.model_in_memory:
            return
        if self.running:
            raise InputError("trainer.model: it cannot be replaced during a run. Remove that.")
        if model is None:  # to free the memory
            self._loaded = None
        else:
            self._take(model)
            self.is_replaced = True

    def amend(self, folder: Path) -> None:
        """Bring a copy of `final/` up to date with what the script has changed since."""
        if self.trained and self.model_in_memory is not None:
            saving.amend_configs(folder, self._configs, self.model_in_memory)
        self._trainer.processing_class.save_pretrained(folder)

    def trained_keys(self) -> dict[str, Any]:
        """The config keys that load the trained weights. A model object needs none."""
        if self.trained is None or self.running or not isinstance(self._source, str):
            return {}
        final = self.trained / FINAL
        if (final / ADAPTER_CONFIG).exists():
            return {"lora": {"start_from": str(final), "targets": None, "dropout": 0}}
        return {"model": {"path": str(final), "revision": None}}

    def begin_another_run(self) -> None:
        """A second train() starts from the first one's weights, in a folder of its own."""
        self._take(self.model())
        self.is_finished = False
        if self.trained and self.output.resolve() in (self.trained, self.trained.parent):
            output = self._trainer.args.output_dir
            self._rounds[output] = self._rounds.get(output, 0) + 1

    def note_run(self, path: Path, is_finished: bool) -> None:
        self.trained, self.is_finished, self._loaded = path.resolve(), is_finished, None
        self.is_replaced, self._configs = False, saving.configs_of(self.model_in_memory)

    @contextmanager
    def generating(self, generation: Generation, step: int) -> Iterator[None]:
        """Around a call of `rollout_func`. Only rank 0 has callbacks that count the steps."""
        if not is_rank_zero():
            self._trainer.state.global_step = step * self._updates
        self.generation = generation
        try:
            yield
        finally:
            self.generation = None

    def _environment(self, given: Keys) -> dict[str, Any] | None:
        trainer = self._trainer
        has_tools = trainer.tools or trainer.environment_factory
        if trainer.rollout_func and has_tools:
            raise InputError(
                "GRPOTrainer: rollout_func makes whole episodes in umbel, so tools and "
                "environment_factory would have no effect. Call the tools in it, or remove it."
            )
        if trainer.rollout_func:
            if not callable(trainer.rollout_func):
                found = brief(trainer.rollout_func)
                raise InputError(f"GRPOTrainer: rollout_func: found {found}. Pass a function.")
            return {"rollout": RolloutFunc(trainer, self)}
        if not has_tools:
            return None
        rounds = given.number("max_tool_calling_iterations")
        return {
            "tools": trainer.tools,
            "use": trainer.environment_factory,
            "max_turns": None if rounds is None else rounds + 1,
            "protocol": "trl",
            "threads": False,  # scripts count on it, as for `signal.alarm` or an open database
        }

    def _own_keys(self) -> dict[str, Any]:
        """umbel's own, from the `umbel` arguments of the config and of the trainer."""
        return merge(dict(self._trainer.args.umbel or {}), self._keys)

    def _take(self, model: Any) -> None:
        self._source, self._quantize, self._lora, self._loaded = model, None, None, None


def _weights(given: Any, rewards: int) -> torch.Tensor:
    listed = as_list(given) or [1] * rewards
    try:
        return torch.tensor([float(each) for each in listed], dtype=torch.float64)
    except (TypeError, ValueError):
        raise InputError(
            f"GRPOConfig: reward_weights: found {brief(given)}. Write a list of numbers."
        ) from None


def _normalised_rewards_of(factory: Any) -> list[dict[str, Any]]:
    """An environment's own reward is named after its class."""
    factories = factory.values() if isinstance(factory, Mapping) else as_list(factory)
    kinds: dict[Any, None] = dict.fromkeys(getattr(each, "func", each) for each in factories)
    if not all(isinstance(kind, type) for kind in kinds):
        raise InputError(
            "GRPOTrainer: environment_factory: with normalize_then_sum, umbel must know which "
            "rewards there are. Pass the class itself, or a functools.partial of it."
        )
    return [{"use": k.__name__, "normalize": "group"} for k in kinds if hasattr(k, "get_reward")]


def _reward_entries(trainer: Any) -> list[dict[str, Any]]:
    functions, tokenizers = trainer.reward_funcs, trainer.reward_processing_classes
    if not functions and not trainer.environment_factory:
        raise InputError("GRPOTrainer: reward_funcs is missing. Pass a function or a model.")
    if tokenizers is not None and len(tokenizers) != len(functions):
        raise InputError(
            f"reward_processing_classes: {len(tokenizers)} for {len(functions)} rewards. "
            "Give each one, or None."
        )
    return [
        rewards.model_reward(each, None if tokenizers is None else tokenizers[number])
        if rewards.is_reward_model(each)
        else {"use": each}
        for number, each in enumerate(functions)
    ]
