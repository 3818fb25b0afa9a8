"""The `resilience` command: its global options, and its subcommands, loaded when they are named."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from budgets.options import suggest
from resilience.core.errors import StoreUnavailableError
from resilience.ops.invocation import Invocation
from resilience.ops.output import Code, CommandError, note

COMMANDS = {
    "status": "commands.status",
    "breakers": "commands.breakers",
    "budgets": "commands.budgets",
    "limits": "commands.limits",
    "audit": "commands.audit",
    "prices": "commands.prices",
    "alerts": "commands.alerts",
    "exporter": "commands.exporter",
    "calls": "history_commands.calls",
    "trace": "history_commands.trace",
    "report": "history_commands.report",
    "dashboard": "history_commands.dashboard",
    "doctor": "commands.doctor",
    "demo": "commands.demo",
}
"""Each subcommand's module. Its `app` holds one command of that name, or is a group."""


class _OnDemand(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            raise CommandError(
                f"There is no command {cmd_name!r}. {suggest(cmd_name, list(COMMANDS))}", Code.USAGE
            )
        holder = typer.Typer(rich_markup_mode=None)
        module = import_module(f"resilience.ops.{COMMANDS[cmd_name]}")
        holder.add_typer(module.app)
        return typer.main.get_group(holder).commands[cmd_name]


app = typer.Typer(cls=_OnDemand, no_args_is_help=True, add_completion=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"llm-resilience {version('llm-resilience')}")
        raise typer.Exit


@app.callback()
def _global_options(
    ctx: typer.Context,
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="The store, or RESILIENCE_STORE.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="The namespace, or RESILIENCE_NAMESPACE.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML or YAML file, or RESILIENCE_CONFIG.")
    ] = None,
    history: Annotated[
        str | None, typer.Option(metavar="URL", help="The history, or RESILIENCE_HISTORY.")
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """See and steer the breakers, budgets and rate limits of all your workers."""
    ctx.obj = Invocation(store=store, namespace=namespace, config=config, history=history)
    ctx.call_on_close(ctx.obj.close)


def main(args: Sequence[str] | None = None) -> None:
    """Run the command, and exit with its code."""
    if args is None:
        args = sys.argv[1:]
        gc.freeze()  # Collecting the imported modules at exit would take a fifth of the time.
    try:
        app(_globals_first(args), prog_name="resilience")
    except (CommandError, StoreUnavailableError, ValueError, OSError) as error:
        note(f"Error: {error}", "red")
        raise SystemExit(_code(error)) from None


def _globals_first(args: Sequence[str]) -> list[str]:
    """After the subcommand, `--namespace prod` would otherwise be read as a label."""
    first: list[str] = []
    rest: list[str] = []
    last: list[str] = []
    words = iter(args)
    for word in words:
        if word.partition("=")[0] in ("--store", "--namespace", "--config", "--history"):
            first += [word] if "=" in word else [word, *islice(words, 1)]
        elif word == "--json" and not rest:
            last = [word]
        else:
            rest += [word, *words] if word == "--" else [word]
    return first + rest + last


def _code(error: Exception) -> Code:
    if isinstance(error, CommandError):
        return error.code
    if isinstance(error, StoreUnavailableError):
        return Code.UNAVAILABLE
    return Code.USAGE if isinstance(error, ValueError) else Code.FAILED
