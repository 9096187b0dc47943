"""The commands and their arguments. Each imports what it needs, so that `--help` is quick."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import umbel
from umbel.cli.output import print_json, stdout_kept_clean
from umbel.errors import InputError, suggestion
from umbel.system.terminal import ConsolePrinter, exit_on_error

if TYPE_CHECKING:
    from umbel.compat.translation import OpenedConfig

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Config keys as KEY=VALUE, such as steps=10."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the run that the output folder holds.")
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Go on from the newest checkpoint, if there is one.")
]
ConfigFile = Annotated[str | None, typer.Argument(help="A TOML or YAML file.", show_default=False)]
ConfigFlag = Annotated[
    str | None, typer.Option("--config", help="The same, as other trainers' commands take it.")
]
TargetName = Annotated[
    str,
    typer.Argument(metavar="MODEL_OR_RUN", help="A run, a checkpoint, a model or an adapter."),
]
Which = Annotated[
    str | None, typer.Option("--checkpoint", help="A run's checkpoint: best, last or a step.")
]
OtherConfig = Annotated[
    Path | None,
    typer.Option("--config", help="Take the data, rewards and sampling from this file."),
]
ReplaceFile = Annotated[bool, typer.Option("--overwrite", help="Replace that file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"umbel {umbel.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Improve a language model from rewards with GRPO."""


@app.command()
def train(
    config: ConfigFile = None,
    overrides: Overrides = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    flag: ConfigFlag = None,
) -> None:
    """Train a model as a config file says."""
    _open(config, flag, overrides).train(overwrite=overwrite, resume=resume)


@app.command()
def convert(
    config: Annotated[
        str | None,
        typer.Argument(
            help="A config of TRL, Axolotl, training-wizard or LLM-Policy-Optimization."
        ),
    ] = None,
    overrides: Overrides = None,
    processes: Annotated[
        int | None, typer.Option(min=1, help="How many devices its batch sizes are for. [1]")
    ] = None,
    flag: ConfigFlag = None,
) -> None:
    """Print another trainer's config as umbel's."""
    print(_open(config, flag, overrides, processes).as_toml(), end="")


@app.command()
def check(
    config: ConfigFile = None,
    overrides: Overrides = None,
    groups: Annotated[int | None, typer.Option(min=1, help="How many groups to sample.")] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="Only plan a run on this many GPUs.")
    ] = None,
    gpu_memory: Annotated[float | None, typer.Option(min=1, help="In GB, of each of them.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(min=1, help="By default 8.")] = None,
    as_json: AsJson = False,
    flag: ConfigFlag = None,
) -> None:
    """Before training: is there a signal, and what will it cost?"""
    checked = _open(config, flag, overrides).activate(ConsolePrinter(stderr=True))
    if gpus or gpu_memory or gpus_per_node:
        if not (gpus and gpu_memory) or groups:
            raise InputError("A plan takes --gpus and --gpu-memory, and samples no --groups.")
        from umbel.commands.checking.cluster import Cluster, plans_as_dict, show_plans

        cluster = Cluster(gpus, gpu_memory * 1e9, gpus_per_node or 8)
        plans = cluster.plans(checked, (notes := ConsolePrinter(stderr=as_json)).warn)
        return (
            print_json(plans_as_dict(cluster, plans))
            if as_json
            else show_plans(notes, cluster, plans)
        )
    from umbel.commands.checking import check as checking
    from umbel.commands.checking.showing import as_dict, show_check

    printer = ConsolePrinter(stderr=as_json)
    printer.say("Sampling a few groups. Nothing is trained or written.", "dim")
    with stdout_kept_clean(as_json):
        found = checking.check(checked, groups, printer.warn)
    if as_json:
        print_json(as_dict(found))
    else:
        show_check(printer, found)


@app.command()
def doctor(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [KEY=VALUE]...",
            help="A model, by default a small random one, and config keys such as device=cpu.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Try each fast path on this machine, and say what it gains."""
    from umbel.config.overrides import is_override

    overrides = [each for each in arguments or () if is_override(each)]
    models = [each for each in arguments or () if each not in overrides]
    if len(models) > 1:
        raise InputError(f"umbel doctor takes one model, but found {models}. Keep one.")
    from umbel.cli.doctor import run_doctor

    run_doctor(next(iter(models), None), overrides, as_json)


@app.command("eval")
def evaluate(
    name: TargetName,
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(help="The held-out rows. [data.eval]")] = None,
    config: OtherConfig = None,
    checkpoint: Which = None,
    as_json: AsJson = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write each prompt's result to this file.")
    ] = None,
    overwrite: ReplaceFile = False,
) -> None:
    """Score a model, a run or a checkpoint on held-out prompts."""
    from umbel.store.targets import open_target

    _require_room(output, overwrite)
    notes = ConsolePrinter(stderr=True)
    target = open_target(name, checkpoint, _settings(config), notes.say)
    from umbel.cli.evaluate import run_eval

    run_eval(target, [*_key("data.eval", data), *(overrides or ())], as_json, output, notes)


@app.command()
def sample(
    name: TargetName,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT] [KEY=VALUE]...", help="A prompt, and config keys."),
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The prompt, if it looks like a key.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Sample. Without it, a prompt's answer is greedy.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write scored groups to this file.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="The rows for those. [data.train]")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many rows.")] = None,
    config: OtherConfig = None,
    checkpoint: Which = None,
    overwrite: ReplaceFile = False,
) -> None:
    """Answer a prompt, or write scored groups for a data set."""
    from umbel.config.overrides import as_table, is_override
    from umbel.store.targets import open_target

    overrides = [each for each in arguments or () if is_override(each)]
    prompts = [each for each in (*(arguments or ()), prompt) if each and each not in overrides]
    usage = "umbel sample takes either one prompt, in quotes, or --output FILE for scored groups."
    if len(prompts) + bool(output) > 1 or (not output and (data or limit)):
        raise InputError(usage)
    _require_room(output, overwrite)
    notes = ConsolePrinter(stderr=True)
    target = open_target(name, checkpoint, _settings(config), notes.say)
    if not (prompts or output or as_table(target.settings, "environment").get("use")):
        raise InputError(usage)  # an environment's `reset` may make the prompt
    from umbel.cli.scoring import run_answer, write_groups

    if output:
        keys = [*_key("data.train", data), *_key("seed", seed), *overrides]
        write_groups(target, keys, output, limit, notes)
    else:
        run_answer(target, overrides, "".join(prompts), seed, notes)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="A run's folder, or several to compare.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="[RUN/report.html, or for several comparison.html]"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's report, or compare runs."""
    from umbel.cli.report import run_report

    run_report(runs, output, as_json)


@app.command()
def export(
    run: Annotated[str, typer.Argument(help="The folder of a run or of a checkpoint.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    overrides: Overrides = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge an adapter into its base.")] = False,
    checkpoint: Which = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="Half precision is smaller, and may round small updates away."),
    ] = None,
    push: Annotated[str | None, typer.Option(help="Also upload it to this Hub id.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new Hub repo public.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an export.")] = False,
) -> None:
    """Write a run's model or adapter, with its tokenizer and a model card."""
    from umbel.store.targets import open_target

    if public and not push:
        raise InputError("--public has no effect without --push OWNER/NAME. Add that.")
    printer = ConsolePrinter()
    target = open_target(run, checkpoint, None, printer.say)
    from umbel.commands.exporting import export as exporting

    exporting.require_room(output, overwrite)
    kind = exporting.export(target, output, merge, dtype, overrides or (), printer.say)
    printer.say(f"Wrote the {kind} to {output}")
    if push:
        printer.say(f"Pushed it to {exporting.push(output, push, public, output)}")


@app.command()
def init(
    recipe: Annotated[str | None, typer.Argument(help="Leave it out to list them.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write. [RECIPE.toml]")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")] = False,
) -> None:
    """Write a commented config to start from."""
    from umbel.recipes import summaries, write_recipe

    if recipe is None:
        print("Recipes, for `umbel init RECIPE`:")
        for name, summary in summaries().items():
            print(f"  {name:<9}{summary}")
    else:
        written = list(map(str, write_recipe(recipe, output, overwrite)))
        print(f"Wrote {', '.join(written)}. Next: umbel train {shlex.quote(written[0])}")


@app.command()
def demo(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[json|tools|images] [KEY=VALUE]...", help="The task, and config keys."
        ),
    ] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Watch a small real model learn to write JSON, call tools or read pictures."""
    from umbel.cli.demo import run_demo
    from umbel.cli.images_demo import run_images_demo
    from umbel.cli.tools_demo import run_tools_demo

    demos = {"json": run_demo, "tools": run_tools_demo, "images": run_images_demo}
    overrides = list(arguments or ())
    name = overrides.pop(0) if overrides and "=" not in overrides[0] else "json"
    if name not in demos:
        raise InputError(
            f"There is no demo {name!r}. Choose from {', '.join(demos)}.{suggestion(name, demos)}"
        )
    demos[name](overrides, overwrite, resume)


def _open(
    first: str | None, flag: str | None, overrides: list[str] | None, processes: int | None = None
) -> "OpenedConfig":
    """With `--config`, the first argument is an override like the others."""
    from umbel.compat.formats import open_config

    arguments = [each for each in (flag, first, *(overrides or ())) if each is not None]
    if not arguments:
        raise InputError("No config is named. Name a file, or write one with `umbel init`.")
    if flag and first and "=" not in first:
        raise InputError(f"Two configs are named, {first} and {flag}. Keep one.")
    return open_config(Path(arguments[0]), arguments[1:], processes=processes)


def _settings(config: Path | None) -> dict[str, Any] | None:
    from umbel.compat.formats import read_settings

    return read_settings(config) if config else None


def _require_room(output: Path | None, overwrite: bool) -> None:
    if output and output.is_dir():
        raise InputError(f"--output: {output} is a folder. Name a file, such as results.jsonl.")
    if output and output.exists() and not overwrite:
        raise InputError(f"--output: {output} exists. Pass --overwrite to replace it.")


def _key(name: str, value: str | int | None) -> list[str]:
    return [] if value is None else [f"{name}={value}"]


def main() -> None:
    with exit_on_error():
        app(prog_name="umbel")
