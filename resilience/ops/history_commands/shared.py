"""What the history's subcommands have in common."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from resilience.history.errors import HistoryUnavailableError, NotInHistoryError, ReplayError
from resilience.history.options import History
from resilience.ops.history_commands.query import FILTERS, narrowed
from resilience.ops.invocation import invocation
from resilience.ops.output import Code, CommandError, Styled
from resilience.stack import Stack

if TYPE_CHECKING:
    from resilience.history.calls import Calls

Id = Annotated[str, typer.Argument(metavar="ID")]

_COLOURS = {"success": "green", "running": "cyan", "refused": "yellow", "unknown": "yellow"}


@contextmanager
def opened(ctx: typer.Context, *, to_make_calls: bool = False) -> Iterator[Stack]:
    """A stack on the history. Only one that makes calls gets the config file's layers."""
    given = invocation(ctx)
    options: dict[str, Any] = {"store_timeout": given.stack._setup.settings.store_timeout}
    if to_make_calls:
        options |= given.configured
    options |= {name: given.option(name) for name in ("store", "namespace", "history")}
    if given.history and isinstance(configured := given.configured.get("history"), History):
        options["history"] = configured.changed(url=given.history)
    try:
        with Stack(*options.pop("layers", ()), **options) as stack:
            yield stack
    except HistoryUnavailableError as error:
        raise CommandError(str(error), Code.UNAVAILABLE) from None
    except (NotInHistoryError, ReplayError) as error:
        raise CommandError(str(error)) from None


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the filters to a command's options, and gives it their calls as its first argument."""

    @wraps(command)
    def run(ctx: typer.Context, **options: Any) -> None:
        texts = {name: options.pop(f"filter_{name}") for name in FILTERS}
        with opened(ctx) as stack:
            given = {name: text for name, text in texts.items() if text is not None}
            calls: Calls = narrowed(stack.history, given)
            command(calls, **options)

    by_name = inspect.Parameter.KEYWORD_ONLY
    _, *own = inspect.signature(command).parameters.values()
    parameters = [inspect.Parameter("ctx", by_name, annotation=typer.Context)]
    parameters += (each.replace(kind=by_name) for each in own)
    for name, (metavar, help) in FILTERS.items():
        option = typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=help)
        kind = Annotated[str | None, option]
        parameters.append(
            inspect.Parameter(f"filter_{name}", by_name, default=None, annotation=kind)
        )
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def status(text: str) -> Styled:
    return Styled(text, _COLOURS.get(text, "red"))
