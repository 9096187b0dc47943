"""`GRPOTrainer`: TRL's interface over `umbel.Trainer`."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerState, set_seed
from transformers.trainer_utils import TrainOutput

from umbel.compat import finishing
from umbel.compat.accounting import Keys
from umbel.compat.bags import changed
from umbel.compat.translation import Opened, Translation
from umbel.compat.trl import adapters, rewards
from umbel.compat.trl.arguments import translate_arguments
from umbel.compat.trl.callbacks import Callbacks, trl_metrics, unheard
from umbel.compat.trl.config import GRPOConfig
from umbel.compat.trl.fields import ARGUMENTS
from umbel.compat.trl.keeping import evaluation_strategy, wants_resuming
from umbel.config.overrides import merge
from umbel.distributed.launch import is_first_process, launched_processes
from umbel.errors import InputError, suggestion
from umbel.evaluating import evaluate_stored
from umbel.folder import ADAPTER_CONFIG, FINAL
from umbel.loaded import adapter_for, tokenizer_for
from umbel.logs import total_seconds
from umbel.model.loading import load_model
from umbel.model.network import Network
from umbel.run import Run
from umbel.targets import Target
from umbel.terminal import Voice

_LACKING = "tools", "rollout_func", "environment_factory", "optimizers"
# A subclass that changes one of these would be passed over in silence.
_TRLS_OWN = (
    "compute_loss",
    "training_step",
    "create_optimizer",
    "get_train_dataloader",
    "_compute_loss",
    "_prepare_inputs",
    "_generate",
    "_calculate_rewards",
    "_get_per_token_logps",
)


class _Accelerator:
    """The little of accelerate's that scripts use."""

    is_main_process = property(lambda _self: is_first_process())
    is_local_main_process = property(lambda _self: os.environ.get("LOCAL_RANK", "0") == "0")
    num_processes = property(lambda _self: launched_processes())

    def print(self, *values: Any, **keys: Any) -> None:
        if is_first_process():
            print(*values, **keys)

    def wait_for_everyone(self) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()


class GRPOTrainer:
    """`umbel` holds umbel's own keys, to lay over the translation."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        *,
        peft_config: Any = None,
        quantization_config: Any = None,
        tokenizer: Any = None,
        umbel: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> None:
        self._refuse_what_cannot_be(others)
        self.args = args = GRPOConfig() if args is None else args
        if not isinstance(args, GRPOConfig):
            raise InputError("GRPOTrainer: args: import GRPOConfig from umbel.compat.trl too.")
        if peft_config is not None and not isinstance(model, str | os.PathLike):
            import peft

            set_seed(int(args.seed))
            model, peft_config = peft.get_peft_model(model, peft_config), None  # in place, as TRL
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._given = {"path": os.fspath(model) if isinstance(model, os.PathLike) else model}
        self._given["tokenizer"] = tokenizer if processing_class is None else processing_class
        self._given["quantize"] = quantization_config and adapters.bits(quantization_config)
        self._lora = None if peft_config is None else adapters.lora_table(peft_config)
        self._rewards = _reward_entries(reward_funcs, reward_processing_classes)
        self._keys = merge(dict(args.umbel or {}), umbel or {})
        self.processing_class = self._given["tokenizer"] = tokenizer_for(self._open().config)
        self.accelerator, self.state = _Accelerator(), TrainerState()
        self.state.is_world_process_zero = is_first_process()
        self._callbacks: list[Any] = []
        self._listener = Callbacks(self._callbacks, args, self.state, self.processing_class)
        self._run: Run | None = None
        self._model: Any = None
        if args.metric_for_best_model is None and args.load_best_model_at_end:
            args.metric_for_best_model = "reward"
        if args.greater_is_better is None and args.metric_for_best_model:
            args.greater_is_better = not args.metric_for_best_model.endswith("loss")
        for callback in callbacks or ():
            self.add_callback(callback)
        self._listener.call("on_init_end")

    @property
    def model(self) -> Any:
        """The model as it is now. One that was given by name is loaded when this is first read."""
        if running := self._listener.run:
            return running.model
        if not isinstance(self._given["path"], str):
            return self._given["path"]
        if self._model is None:
            config = self._open(self._trained_keys()).config
            network = Network(load_model(config.model, config.device, config.dtype))
            if config.lora:
                network.attach(
                    adapter_for(config, lambda _: None), config.lora.start_from, config.seed
                )
            self._model = network.adapted or network.model
            if self._run is None:  # the script may change it, so it is the one to train
                self._given |= {"path": self._model, "quantize": None}
                self._lora = None
        return self._model

    def train(self, resume_from_checkpoint: Any = None) -> TrainOutput:
        if self.train_dataset is None:
            raise InputError("GRPOTrainer: train_dataset is missing. Pass one.")
        opened = self._open()
        self._listener.configure(opened.config)
        resume = wants_resuming(resume_from_checkpoint, opened.translation)
        try:
            self._run = opened.train(resume=resume, listeners=[self._listener])
        except InputError as error:
            told = str(error).replace("--resume (resume=True)", "resume_from_checkpoint=True")
            error.args = (
                told.replace("--overwrite (overwrite=True)", "overwrite_output_dir=True"),
            )
            raise
        self._model = None
        losses = [entry["loss"] for entry in self.state.log_history if "loss" in entry]
        lines = self._run.metrics if is_first_process() else []
        metrics = {"train_runtime": total_seconds(lines), "train_loss": fmean(losses or [0.0])}
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(self, eval_dataset: Any = None) -> dict[str, float]:
        rows = self.eval_dataset if eval_dataset is None else eval_dataset
        if rows is None:
            raise InputError("evaluate: there is no eval_dataset. Pass one.")
        keys = self._trained_keys()
        if torch.cuda.is_available() and launched_processes() > 1:
            keys["device"] = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        voice = Voice()
        voice.console.quiet = not is_first_process()
        target = Target({}, datetime.now().astimezone(), run=self._run.path if self._run else None)
        metrics = trl_metrics([evaluate_stored(target, self._open(keys, rows).config, voice)])
        self.log(metrics)
        self._listener.call("on_evaluate", metrics=metrics)
        return metrics

    def save_model(self, output_dir: Any = None) -> None:
        run = self._run.path if self._run else Path(self._open().translation.settings["output"])
        if is_first_process():
            finishing.copy_final(run, Path(output_dir) if output_dir else run)

    def push_to_hub(self, *_: Any, **__: Any) -> None:
        """What TRL would put in the model card is left out: umbel writes its own."""
        if self._run is None:
            raise InputError("There is no trained model to push yet. Call train() first.")
        if is_first_process():
            repository = self.args.hub_model_id or self._run.path.name
            finishing.pushing(repository, self.args.hub_private_repo is False)(self._run.path)

    def add_callback(self, callback: Any) -> None:
        callback = callback() if isinstance(callback, type) else callback
        if (events := unheard(callback)) and is_first_process():
            Voice().warn(f"{type(callback).__name__}: umbel never calls {', '.join(events)}.")
        self._callbacks.append(callback)

    def log(self, logs: Mapping[str, float]) -> None:
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self._listener.call("on_log", logs=logs)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        self.accelerator.print(f"{split} metrics: {json.dumps(metrics, indent=2)}")

    def save_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        if is_first_process():
            self._output(f"{split}_results.json").write_text(json.dumps(metrics, indent=2))

    def save_state(self) -> None:
        if is_first_process():
            self.state.save_to_json(str(self._output("trainer_state.json")))

    def is_world_process_zero(self) -> bool:
        return is_first_process()

    def _open(self, keys: Mapping[str, Any] | None = None, held_out: Any = None) -> Opened:
        """Anew each time: scripts change `args` after making the trainer."""
        out = Translation("TRL", "GRPOConfig", launched_processes())
        given = Keys(changed(self.args, ARGUMENTS), ARGUMENTS, out)
        out.settings |= {
            "model": {key: value for key, value in self._given.items() if value is not None},
            "data": {"train": [] if self.train_dataset is None else self.train_dataset},
            "rewards": [dict(each) for each in self._rewards],
            "lora": self._lora and {key: value for key, value in self._lora.items() if value},
        }
        if held_out is None and evaluation_strategy(given) != "no":
            held_out = self.eval_dataset
            if held_out is None:
                raise given.error("eval_strategy", "there is no eval_dataset. Pass one.")
        if isinstance(held_out, Mapping):
            raise InputError(
                "eval_dataset: umbel holds out one data set. Join these, or choose one."
            )
        out.set("data.eval", held_out)
        translate_arguments(given, out)
        return out.open(keys=merge(self._keys, keys or {}))

    def _trained_keys(self) -> dict[str, Any]:
        """Those that lead to the trained weights. An object has them already."""
        if self._run is None or not isinstance(self._given["path"], str):
            return {}
        final = self._run.path / FINAL
        if (final / ADAPTER_CONFIG).exists():
            return {"lora": {"start_from": str(final), "targets": None, "dropout": 0}}
        return {"model": {"path": str(final), "revision": None}}

    def _output(self, name: str) -> Path:
        folder = Path(self._open().config.output or "")
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name

    def _refuse_what_cannot_be(self, others: Mapping[str, Any]) -> None:
        for name, value in others.items():
            if name not in _LACKING:
                known = GRPOTrainer.__init__.__annotations__
                raise InputError(f"GRPOTrainer: {name}: unknown argument.{suggestion(name, known)}")
            if value and value != (None, None):
                raise InputError(f"GRPOTrainer: {name}: umbel has no equivalent. Remove it.")
        for name in (name for name in dir(self) if name.startswith(_TRLS_OWN)):
            raise InputError(
                f"{type(self).__name__}.{name}: umbel never calls it, so your change would be "
                "lost. Remove it, or keep this script on TRL."
            )


def _reward_entries(functions: Any, tokenizers: Any) -> list[dict[str, Any]]:
    listed = list(functions) if isinstance(functions, list | tuple) else [functions]
    if functions is None or not listed:
        raise InputError("GRPOTrainer: reward_funcs is missing. Pass a function or a model.")
    own = list(tokenizers) if isinstance(tokenizers, list | tuple) else [tokenizers]
    if tokenizers is not None and len(own) != len(listed):
        raise InputError(
            f"reward_processing_classes: {len(own)} for {len(listed)} rewards. "
            "Give each one, or None."
        )
    return [
        rewards.model_reward(each, None if tokenizers is None else own[number])
        if isinstance(each, str) or hasattr(each, "save_pretrained")
        else {"use": each}
        for number, each in enumerate(listed)
    ]
