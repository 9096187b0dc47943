"""The commands, and the exit code of each kind of ending."""

import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import umbel
from umbel.errors import InputError, TrainingError
from umbel.terminal import printable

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
    config: Annotated[Path, typer.Argument(help="A TOML or YAML file.")],
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model as a config file says."""
    from umbel.config import load_config

    checked = load_config(config, overrides or ())
    umbel.Trainer(checked, overwrite=overwrite).train()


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
def demo(overrides: Overrides = None, overwrite: Overwrite = False) -> None:
    """Watch a small real model learn to write JSON."""
    from umbel.cli.demo import run_demo

    run_demo(overrides or (), overwrite)


def main() -> None:
    try:
        app(prog_name="umbel")
    except InputError as error:
        _fail(str(error), 2)
    except TrainingError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _fail(message: str, code: int) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(code)
