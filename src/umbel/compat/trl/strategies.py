"""When transformers' Trainer logs, evaluates and saves, and what it does at the end."""

import math
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

from umbel.compat.exporting import Repository
from umbel.compat.keys import Keys
from umbel.compat.translation import Translation
from umbel.compat.trl.checkpoints import is_newest
from umbel.errors import InputError

NO_LIMIT = 10**9
_TRACKERS = "wandb", "tensorboard", "mlflow"
_STRATEGIES = {"no": "no", False: "no", "steps": "steps", "epoch": "epoch"}


def evaluation_strategy(keys: Keys) -> str:
    return keys.choice(
        "evaluation_strategy" if "evaluation_strategy" in keys else "eval_strategy", _STRATEGIES
    )


def translate_logging_and_saving(keys: Keys, out: Translation, updates: int) -> None:
    out.set("output", keys["output_dir"] or "trainer_output")
    out.overwrite = keys["overwrite_output_dir"]
    out.resume = wants_resuming(
        keys["resume_from_checkpoint"], Path(out.settings["output"]), out.origin
    )
    saving = keys.choice("save_strategy", _STRATEGIES | {"best": "best"})
    out.set("checkpoint.every_minutes", 0)
    out.set("checkpoint.keep", 0 if saving == "no" else keys.number("save_total_limit") or NO_LIMIT)
    if saving in ("steps", "epoch"):
        _every(out, "checkpoint", keys["save_steps"] if saving == "steps" else None, updates)
    _logging(keys, out, updates)
    if out.settings["data"].keys() & {"eval", "eval_share"}:
        _evaluation(keys, out, updates)
    if keys["push_to_hub"]:
        name = keys["hub_model_id"] or Path(out.settings["output"]).name
        public = keys.flag("hub_private_repo") is False
        repository = Repository(name, public, keys["hub_token"])
        command = f"umbel export RUN --output DIR --push {shlex.quote(name)}{' --public' * public}"
        out.before_training.append(repository.create)
        out.after_training[command] = repository.push_run
        out.notes.append(f"At the end it is pushed to {name}{', privately' * (not public)}.")


def wants_resuming(asked: object, run: Path, origin: str) -> bool:
    """umbel goes on from its own newest checkpoint, so a path must be that."""
    if not isinstance(asked, str | Path) or str(asked).lower() in ("true", "false"):
        return str(asked).lower() == "true"
    if not is_newest(Path(asked).expanduser(), run.expanduser()):
        raise InputError(
            f"{origin}: resume_from_checkpoint: {asked} is not umbel's newest checkpoint in "
            f"{run}. Write true; or name another trainer's weights as the model."
        )
    return True


def _logging(keys: Keys, out: Translation, updates: int) -> None:
    every = keys["logging_steps"] if keys.choice("logging_strategy", _STRATEGIES) == "steps" else 0
    steps = every * out.settings.get("steps", 0) if every < 1 else every / updates
    out.set("logging.every", every := max(1, math.ceil(steps)))
    out.set("logging.samples_every", every if keys["log_completions"] else 0)
    out.set("logging.name", keys["run_name"])
    asked = [name for name in keys.listed("report_to") if name != "none"]
    installed = [name for name in _TRACKERS if find_spec(name)]
    trackers = installed if asked == ["all"] else [name for name in asked if name in _TRACKERS]
    if others := [name for name in asked if name not in (*_TRACKERS, "all")]:
        out.notes.append(f"Nothing is reported to {', '.join(others)}: umbel has no such tracker.")
    out.set("logging.report_to", trackers or None)
    if "tensorboard" in trackers:
        out.set("logging.folder", keys["logging_dir"])


def _evaluation(keys: Keys, out: Translation, updates: int) -> None:
    strategy = evaluation_strategy(keys)
    if strategy == "no":
        out.set("evaluation.every", 0)
    else:
        steps = keys.number("eval_steps") or keys["logging_steps"] if strategy == "steps" else None
        _every(out, "evaluation", steps, updates)
    samples = keys.number("num_generations_eval") or keys["num_generations"]
    out.settings["evaluation"] |= {"samples": samples, "greedy": False, "max_prompts": NO_LIMIT}
    if out.settings["checkpoint"]["keep"] and keys["load_best_model_at_end"]:
        out.set("checkpoint.final", "best")
    metric = str(keys["metric_for_best_model"] or "loss").removeprefix("eval_")
    names = _evaluation_sets(out)
    if metric not in ("loss", *(f"{name}_loss" for name in names)):
        if own := [name for name in names if metric.startswith(f"{name}_")]:
            metric = f"sources/{own[0]}/{metric.removeprefix(f'{own[0]}_')}"
        out.set("evaluation.metric", re.sub(r"^((.*/)?rewards/.*)/mean$", r"\1", metric))
        out.set("evaluation.lower_is_better", keys.flag("greater_is_better") is False)
    elif out.settings["checkpoint"].get("final"):
        out.notes.append(
            "The best model is the one with the highest reward: GRPO's loss says nothing."
        )


def _evaluation_sets(out: Translation) -> list[str]:
    """The names in a dict of them, longest first."""
    given = out.settings["data"].get("eval")
    sources = [e for e in given if isinstance(e, dict)] if isinstance(given, list) else []
    return sorted((each["name"] for each in sources if each.keys() == {"path", "name"}), key=len)[
        ::-1
    ]


def _every(out: Translation, table: str, steps: float | None, updates: int) -> None:
    """`None` is every epoch, and a number below 1 a share of the run."""
    if steps is None or (0 < steps < 1 and "epochs" in out.settings):
        out.set(f"{table}.every_epochs", steps * out.settings["epochs"] if steps else 1)
    else:
        whole = steps * out.settings.get("steps", 0) if steps < 1 else steps / updates
        out.set(f"{table}.every", math.ceil(whole))
