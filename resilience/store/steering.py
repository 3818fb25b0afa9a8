"""The store as `stack.budgets`, `stack.breakers` and their kin use it."""

from collections.abc import Callable
from typing import Any

from resilience.store.base import Argument
from resilience.store.namespace import Namespace
from resilience.store.session import Session, sessions


class Steering:
    def __init__(self, session: Callable[[], Session]) -> None:
        self._session = session

    @property
    def namespace(self) -> Namespace:
        return self._session().namespace

    def sync(self) -> None:
        """Settle all that this process owes the namespace, so that a read sees it."""
        own = self._session()
        for session in list(sessions.values()):
            if session is not own and session.namespace.place == own.namespace.place:
                session.flush()
        own.sync()

    def execute(self, source: str, *args: Argument) -> Any:
        return self.namespace.execute(source, *args)
