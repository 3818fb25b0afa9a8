"""Hooks a library without importing it."""

import logging
from collections.abc import Callable
from types import ModuleType

import wrapt

log = logging.getLogger("resilience")


def when_imported(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Run the hook now if the module is loaded, or else once it is."""

    def guarded(module: ModuleType) -> None:
        try:
            hook(module)
        except AttributeError as missing:  # Raising would break the user's own `import`.
            log.warning(
                "This release of %s is not one that llm-resilience knows (%s). Some of its "
                "requests may escape the stack or its deadlines: upgrade both.",
                name,
                missing,
            )

    wrapt.register_post_import_hook(guarded, name)
