"""`GRPOTrainer`: TRL's interface over `umbel.Trainer`."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerState
from transformers.trainer_utils import TrainOutput

from umbel.commands.evaluate import evaluate_stored
from umbel.compat import exporting
from umbel.compat.translation import OpenedConfig
from umbel.compat.trl import checkpoints, saving
from umbel.compat.trl.accelerator import Accelerator
from umbel.compat.trl.base_trainer import BaseTrainer
from umbel.compat.trl.callbacks import CallbackHandler
from umbel.compat.trl.config import GRPOConfig
from umbel.compat.trl.job import Job
from umbel.compat.trl.metrics import EvalMetrics, trl_metrics
from umbel.compat.trl.strategies import wants_resuming
from umbel.compat.trl.subclassing import refusal, refuse_overrides
from umbel.config.table import as_list
from umbel.distributed.launch import is_rank_zero, launched_processes
from umbel.errors import InputError, suggestion
from umbel.run import Run
from umbel.store.checkpoints import Checkpoints
from umbel.store.folder import FINAL
from umbel.store.logs import total_seconds
from umbel.store.targets import Target
from umbel.system.terminal import ConsolePrinter

_UNSUPPORTED = ("optimizers",)
# A subclass may change these: umbel calls them where TRL does, or only scripts call them.
_CALLED = {
    *("train", "evaluate", "log", "save_model", "_save", "push_to_hub", "create_model_card"),
    *("add_callback", "pop_callback", "remove_callback", "log_metrics", "save_metrics", "end"),
    *("save_state", "metrics_format", "is_world_process_zero", "is_local_process_zero", "predict"),
    *("get_num_trainable_parameters", "get_learning_rates"),
}


class GRPOTrainer(BaseTrainer):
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
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        tokenizer: Any = None,
        umbel: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> None:
        _refuse_arguments(others)
        refuse_overrides(self, BaseTrainer, _CALLED)
        self.args = args = GRPOConfig() if args is None else args
        if not isinstance(args, GRPOConfig):
            raise InputError("GRPOTrainer: args: import GRPOConfig from umbel.compat.trl too.")
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.processing_class = tokenizer if processing_class is None else processing_class
        self.reward_funcs, self.tools = as_list(reward_funcs), as_list(tools)
        self.rollout_func, self.environment_factory = rollout_func, environment_factory
        tokenizers = reward_processing_classes
        self.reward_processing_classes = None if tokenizers is None else as_list(tokenizers)
        self.accelerator, self.state = Accelerator(args), TrainerState()
        self.state.is_world_process_zero = is_rank_zero()
        self.state.is_local_process_zero = self.accelerator.is_local_main_process
        self._metrics: Any = {mode: defaultdict(list) for mode in ("train", "eval")}
        self._job = Job(self, model, peft_config, quantization_config, umbel or {})
        self.processing_class = self._job.processing_class()
        if args.metric_for_best_model is None and args.load_best_model_at_end:
            args.metric_for_best_model = "reward"
        if args.greater_is_better is None and args.metric_for_best_model:
            args.greater_is_better = not args.metric_for_best_model.endswith("loss")
        self.callback_handler = CallbackHandler(self, self._job)
        for callback in callbacks or ():
            self.add_callback(callback)
        self.callback_handler.call("on_init_end")

    @property
    def model(self) -> Any:
        """The model as it is now. One that was given by name is loaded when this is first read."""
        return self._job.model()

    @model.setter
    def model(self, model: Any) -> None:
        if "_job" in vars(self):  # before that, TRL would replace it with its argument
            self._job.replace_model(model)

    @model.deleter
    def model(self) -> None:
        self._job.replace_model(None)

    def train(
        self,
        resume_from_checkpoint: Any = False,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,  # a model's outputs, which GRPO does not evaluate
    ) -> TrainOutput:
        if self.train_dataset is None and self.environment_factory is None:
            raise InputError("GRPOTrainer: train_dataset is missing. Pass one.")
        if trial is not None:
            raise refusal(self, "train(trial=)", "umbel has no hyperparameter search")
        refuse_overrides(self, BaseTrainer, _CALLED)
        if self._job.is_finished and not resume_from_checkpoint:
            self._job.begin_another_run()
        opened = self._job.open(to_train=True)
        if self._overrides("evaluate") and opened.config.data.eval:
            raise refusal(self, "evaluate", "umbel does not call it during training")
        if opened.translation.after_training:  # that is the push, which a subclass may have changed
            opened.translation.after_training = {"push": lambda _run: self.push_to_hub()}
        resume = _resumes(resume_from_checkpoint, opened)
        self.callback_handler.configure(opened.config)
        try:
            Accelerator.are_training = True
            run = opened.train(resume=resume, listeners=[self.callback_handler])
        except InputError as error:
            told = str(error).replace("--resume (resume=True)", "resume_from_checkpoint=True")
            error.args = (
                told.replace("--overwrite (overwrite=True)", "overwrite_output_dir=True"),
            )
            raise
        finally:
            Accelerator.are_training = False
        self.accelerator.prepare_logging()
        if not is_rank_zero():  # it has no listeners
            self._job.note_run(run.path, is_finished=True)
        return _summary(run, self.state, opened.config.sampling.prompts)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        rows, job = self.eval_dataset if eval_dataset is None else eval_dataset, self._job
        if isinstance(rows, str):
            rows = self.eval_dataset[rows]
        if rows is None:
            raise InputError("evaluate: there is no eval_dataset. Pass one.")
        if isinstance(rows, Mapping):
            prefixes = {name: f"{metric_key_prefix}_{name}" for name in rows}
            parts = (self.evaluate(rows[name], None, prefixes[name]) for name in rows)
            return {key: value for part in parts for key, value in part.items()}
        keys, start = job.trained_keys(), time.perf_counter()
        if torch.cuda.is_available() and launched_processes() > 1:
            keys["device"] = f"cuda:{self.accelerator.local_process_index}"
        printer = ConsolePrinter()
        printer.console.quiet = not is_rank_zero()
        target = Target({}, datetime.now().astimezone(), run=None if job.running else job.trained)
        evaluated = evaluate_stored(target, job.open(keys, rows).config, printer)
        found = trl_metrics([evaluated.metrics])
        found["eval_runtime"] = time.perf_counter() - start
        metrics = EvalMetrics(
            (metric_key_prefix + k.removeprefix("eval"), v) for k, v in found.items()
        )
        self.log(metrics)
        self.callback_handler.call("on_evaluate", metrics=metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds the means of what the script has put in `_metrics`."""
        prefix = "eval_" * any(key.startswith("eval_") for key in logs)
        for mode in ("eval",) if prefix else ("train", "eval"):  # the model is always in eval mode
            for name, values in self._metrics[mode].items():
                logs |= {prefix + name: fmean(map(float, values))} if values else {}
            self._metrics[mode].clear()
        self.callback_handler.log(logs)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        if is_rank_zero():
            self._save(os.fspath(output_dir or self._job.output))

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        job, folder = self._job, Path(output_dir or self._job.output)
        run = job.trained or job.output  # a script may only save what an earlier call of it trained
        is_untrained = job.trained is None and job.model_in_memory is not None
        if state_dict is not None:
            self.model.save_pretrained(folder, state_dict=state_dict)
            self.processing_class.save_pretrained(folder)
        elif job.running or job.is_replaced or is_untrained or not (run / FINAL).is_dir():
            saving.save_object(self.model, self.processing_class, folder)
        else:
            exporting.copy_final(run, folder)
            job.amend(folder)

    def create_model_card(
        self, model_name: Any = None, dataset_name: Any = None, tags: Any = None, **others: Any
    ) -> None:
        """umbel's own card, with these names and tags."""
        if is_rank_zero():
            name = model_name if isinstance(model_name, str) else self.hub_model_id
            text = saving.card_of(self._job.trained, name)
            self._job.card = others | {"dataset_name": dataset_name, "tags": tags}
            saving.write_card(self._file(saving.CARD), text, self._job.card)

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,  # it always is
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> str | None:
        job = self._job
        if job.trained is None and not job.running:
            raise InputError("There is no trained model to push yet. Call train() first.")
        if not is_rank_zero():
            return None
        self.callback_handler.call("on_push_begin")

        def fill(folder: Path) -> None:
            if job.running or job.is_replaced:
                saving.save_object(self.model, self.processing_class, folder)
            else:
                exporting.export_run(job.trained or Path(), folder)
                job.amend(folder)
            text = saving.card_of(job.trained, self.hub_model_id)
            if self._overrides("create_model_card"):
                self.create_model_card(**card)
                own = self._file(saving.CARD)
                text = own.read_text(encoding="utf-8") if own.exists() else text
            saving.write_card(folder / saving.CARD, text, job.card | card)

        public = (self.args.hub_private_repo if private is None else private) is False
        hub = exporting.Repository(self.hub_model_id, public, token or self.args.hub_token)
        return hub.push(fill, (job.trained or job.output) / FINAL, commit_message, revision)

    def _overrides(self, name: str) -> bool:
        return vars(self).get(name, getattr(type(self), name)) is not _STOCK[name]


_STOCK = dict(vars(GRPOTrainer))  # a script may patch the class itself


def _refuse_arguments(others: Mapping[str, Any]) -> None:
    for name, value in others.items():
        if name not in _UNSUPPORTED:
            known = GRPOTrainer.__init__.__annotations__
            raise InputError(f"GRPOTrainer: {name}: unknown argument.{suggestion(name, known)}")
        if value and value != (None, None):
            raise InputError(f"GRPOTrainer: {name}: umbel has no equivalent. Remove it.")


def _resumes(asked: Any, opened: OpenedConfig) -> bool:
    """`None` is what `get_last_checkpoint` gives a job that was stopped before it had a folder to
    find. Such a run goes on from umbel's own checkpoint, or else starts again."""
    run, out = Path(opened.config.output or "").expanduser(), opened.translation
    if checkpoints.is_unseen(run) and not out.overwrite:
        has_checkpoint = bool(Checkpoints(run).paths())
        if asked is None if has_checkpoint else not asked and not (run / FINAL).exists():
            then = "goes on" if has_checkpoint else "has no checkpoint, so it starts again"
            out.notes.append(f"The unfinished run in {run} {then}.")
            return True
    return wants_resuming(asked, run, out.origin)


def _summary(run: Run, state: TrainerState, prompts: int) -> TrainOutput:
    losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
    lines = run.metrics if is_rank_zero() else []
    seconds, steps = total_seconds(lines), max((line["step"] for line in lines), default=0)
    metrics = {
        "train_runtime": seconds,
        "train_samples_per_second": seconds and steps * prompts / seconds,
        "train_steps_per_second": seconds and state.global_step / seconds,
        "total_flos": state.total_flos,
        "train_loss": fmean(losses or [0.0]),
        "epoch": state.epoch or 0.0,
    }
    for entry in state.log_history[-1:]:  # scripts look for these there too
        entry |= metrics
    return TrainOutput(state.global_step, metrics["train_loss"], metrics)
