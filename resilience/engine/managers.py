"""A context manager that a decorated function returns, and that sends only once it is entered."""

from typing import Any

import wrapt

from resilience.core.scope import Scope, active_scope, restore_scope

# The SDKs' stream helpers and streaming responses, and what `@contextmanager` makes.
_NAMES = ("StreamManager", "ResponseContextManager", "GeneratorContextManager")


def sends_on_entry(kind: type) -> bool:
    return kind.__name__.endswith(_NAMES)


class ScopedManager(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Is entered in the function's scope, so that its request goes through the stack."""

    def __init__(self, manager: Any, scope: Scope) -> None:
        super().__init__(manager)
        self._self_scope = scope

    def __enter__(self) -> Any:
        token = active_scope.set(self._self_scope)
        try:
            return self.__wrapped__.__enter__()
        finally:
            restore_scope(token)

    async def __aenter__(self) -> Any:
        token = active_scope.set(self._self_scope)
        try:
            return await self.__wrapped__.__aenter__()
        finally:
            restore_scope(token)

    async def __aexit__(self, *error: Any) -> Any:
        return await self.__wrapped__.__aexit__(*error)
