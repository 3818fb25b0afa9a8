"""Which reply comes next, for each model."""

from collections import defaultdict, deque
from collections.abc import Callable

from resilience.testing.reply import Reply
from resilience.testing.request import Request

Step = Reply | Callable[[Request], Reply]


class Script:
    """Steps and standing replies by model, where None stands for every model."""

    def __init__(self) -> None:
        self.steps: defaultdict[str | None, deque[Step]] = defaultdict(deque)
        self.standing: dict[str | None, Step] = {None: Reply()}

    def take(self, model: str | None) -> Step:
        if steps := self.steps.get(model) or self.steps.get(None):
            return steps.popleft()
        return self.standing.get(model, self.standing[None])


def split_model(first: str | Step, rest: tuple[Step, ...]) -> tuple[str | None, tuple[Step, ...]]:
    """Tell `("gpt-4o", step, ...)` from `(step, ...)`."""
    model, steps = (first, rest) if isinstance(first, str) else (None, (first, *rest))
    if not steps or not all(isinstance(step, Reply) or callable(step) for step in steps):
        raise TypeError(f"Expected Reply objects, or functions that return one, not {steps!r}.")
    return model, steps
