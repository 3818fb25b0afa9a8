"""The contenders around one function or client."""

from contextlib import contextmanager

from tests.bench import hand_built, ours, workload
from tests.bench.settings import ROOMY
from tests.bench.timing import Contender

BARE, OURS, EMBEDDED, HAND_BUILT = (
    "bare",
    "llm-resilience",
    "llm-resilience, embedded",
    "hand-built",
)
ROUTER = "Router"


@contextmanager
def lineup(url, is_async, *, function=None, client=None, request=None, limits=ROOMY):
    """Ours decorates `function` or wraps the OpenAI `client`, on Redis and on its own store."""
    request = request or workload.request()
    send = function or client.chat.completions.create

    def through(stack):
        guarded = stack(function) if function else stack.wrap(client).chat.completions.create
        return ours.contender(stack, guarded, is_async, request)

    with ours.full_stack(url, limits) as shared, ours.full_stack(None, limits) as embedded:
        yield {
            BARE: Contender(lambda: send(**request)),
            OURS: through(shared),
            EMBEDDED: through(embedded),
            HAND_BUILT: hand_built.contender(url, send, is_async, request, limits),
        }


def without(contenders, *names):
    return {name: each for name, each in contenders.items() if name not in names}


def added(figures):
    """What each contender adds to the bare call."""
    return {name: each.over(figures[BARE]) for name, each in without(figures, BARE).items()}
