"""`@tool`: notes that a function really ran."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from inspect import iscoroutinefunction
from typing import Any, TypeVar, cast

from resilience.agents.settings import enclosing_stack
from resilience.agents.workflows.results import ToolRun

F = TypeVar("F", bound=Callable[..., Any])

tool_logs: ContextVar[tuple[list[ToolRun], ...]] = ContextVar("resilience_tools", default=())
"""One for each step that is running here."""


def tool(function: F) -> F:
    """Inside a workflow, each run of the function is noted in its step and in the trace."""
    name = function.__name__

    @wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        with _noting(name):
            return function(*args, **kwargs)

    @wraps(function)
    async def noted_async(*args: Any, **kwargs: Any) -> Any:
        with _noting(name):
            return await function(*args, **kwargs)

    return cast("F", noted_async if iscoroutinefunction(function) else noted)


@contextmanager
def _noting(name: str) -> Iterator[None]:
    stack, failure = enclosing_stack.get(), None
    try:
        with stack.span("tool", name) if stack else nullcontext():
            yield
    except BaseException as error:
        failure = type(error).__name__
        raise
    finally:
        for log in tool_logs.get():
            log.append(ToolRun(name, failure))
