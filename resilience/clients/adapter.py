"""What the files of all clients share."""

import io
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final, NamedTuple
from urllib.parse import unquote, urlsplit

from budgets.prices import provider_at
from budgets.usage import Usage
from resilience.clients.errors import classify
from resilience.core.call import Call
from resilience.core.errors import UnsuitableTargetError
from resilience.core.failure import Failure
from resilience.core.format import Demand, Format, Reading, Request
from resilience.core.importing import when_imported
from resilience.core.port import drive
from resilience.core.route import Route, Target, fingerprint
from resilience.core.watch import is_sending
from resilience.engine.entry import enter, watching

if TYPE_CHECKING:
    from resilience.engine.setup import Setup


class Binding(NamedTuple):
    """What a client was wrapped with."""

    setups: "tuple[Setup, ...]" = ()
    labels: Mapping[str, str] = {}

    def around(self, inner: "Binding") -> "Binding":
        setups = (*self.setups, *(each for each in inner.setups if each not in self.setups))
        return Binding(setups, {**inner.labels, **self.labels})


UNBOUND: Final = Binding()
UNNAMED: Final = "unknown"
"""Stands for the model of a request that names none."""
DEPLOYMENTS: Final = "/openai/deployments/"
AT_DEPLOYMENTS: Final = (
    "openai-chat",
    "openai-completions",
    "openai-embeddings",
    "anthropic-messages",
)
"""The formats that Azure serves at a deployment's address. Messages get there as chat."""
_installing: Final = threading.RLock()


def binding_of(client: object) -> Binding:
    binding: Binding = getattr(client, "__dict__", {}).get("_resilience", UNBOUND)
    return binding


def is_seen(binding: Binding) -> bool:
    """Whether a request that is made here, by a client with this binding, is a call of ours."""
    return watching() if binding is UNBOUND else not is_sending()


def run(call: Call, binding: Binding) -> Any:
    """Take a call through its stacks. Gives the reply or, for an async call, an awaitable."""
    entered = enter(call, *binding)
    return entered if call.port.is_async else drive(entered)


class Adapter:
    """Puts one client library's requests through the stack."""

    module: str
    """The module to hook, once something else has imported it."""
    _installed = False

    def accepts(self, client: object) -> bool:
        return False

    def wrap(self, client: Any, binding: Binding) -> Any:
        """A copy of the client, whose `binding_of` is `binding`."""
        self.install()
        return borrowed(client, binding)

    def install(self) -> None:
        """Hook the library now or when it is imported, once however often this is called."""
        if not self._installed:
            with _installing:
                if not self._installed:
                    when_imported(self.module, self.hook)
                    self._installed = True

    def hook(self, module: ModuleType) -> None:
        """Patch the library's classes, to see the requests inside decorated functions."""
        raise NotImplementedError

    def prepare(self, target: Target, client: Any = None) -> None:
        """Load what a fallback will need, from this client or from any of this library's."""


class ClientCall(Call):
    """A call, with what its route needs besides the request. Routes themselves hold no client."""

    client: Any
    send: Any
    """The library's own method, bound to the client."""
    options: Any
    """Whatever else that method takes."""
    access: Mapping[str, Any]
    """For litellm: the keys, addresses and headers, which are kept out of `request`."""
    alias = ""
    """For litellm: the model that was asked for, where `model` is the deployment that runs."""
    prefix = ""
    """A provider's name that this server would not know as a part of the model's."""


class Unpriced(Format):
    """An endpoint that is billed by the image, the minute or the job."""

    name = "unpriced"

    def demand(self, request: Request, provider: str, model: str) -> Demand:
        return Demand(Usage(), likely_input=0, cap=0)

    def read(self, reply: Any) -> Reading:
        return Reading()


UNPRICED: Final = Unpriced()


class ClientRoute(Route):
    def __init__(
        self, wire: Format, url: str, secret: str, retries: int, provider: str = ""
    ) -> None:
        """`provider` is who serves `url` if the address does not tell."""
        self.format = wire
        self.url = url
        self.priced = wire is not UNPRICED
        self.provider = provider_at(url) or provider
        self.endpoint = endpoint_of(url)
        self.credential = fingerprint(secret) if secret else ""
        self.retries = retries
        self.deployment = deployment_at(url) if wire.name in AT_DEPLOYMENTS else ""
        """The Azure deployment that runs each request, whatever model the request names."""

    def failure(self, error: Exception | Mapping[str, Any]) -> Failure:
        return classify(error)

    def check_fallback(self, call: Call, target: Target) -> None:
        if not self.priced and target.model != call.model:
            raise UnsuitableTargetError("only text and chat requests fall back to another model")


class OpaqueRoute(ClientRoute):
    """For what a library sends apart from its usual requests, with retries that we cannot stop."""

    def send(self, call: ClientCall) -> Any:  # type: ignore[override]
        return call.send(**call.request)

    def failure(self, error: Exception | Mapping[str, Any]) -> Failure:
        return replace(super().failure(error), should_retry=False)

    def retarget(self, call: Call, target: Target) -> Call:
        raise UnsuitableTargetError("a request of this kind does not fall back")


def repeatable(files: Any) -> Any:
    """The files at their start, with any that can be read only once, such as a pipe, in memory."""
    if type(files) is dict:
        return {name: repeatable(each) for name, each in files.items()}
    if type(files) in (list, tuple):
        return type(files)(repeatable(each) for each in files)
    if not hasattr(files, "read"):
        return files
    if getattr(files, "seekable", bool)():
        files.seek(0)
        return files
    content = io.BytesIO(files.read())
    content.name = str(getattr(files, "name", "upload"))
    return content


def deployment_at(url: str) -> str:
    return unquote(urlsplit(url).path.partition(DEPLOYMENTS)[2].partition("/")[0])


def endpoint_of(url: str) -> str:
    """The host and port, which hold no secret."""
    server = urlsplit(url).netloc.rpartition("@")[2].lower()
    return server.removesuffix(":443" if url.startswith("https:") else ":80")


def is_from(value: object, package: str, class_name: str) -> bool:
    """`isinstance`, for a class that may not be imported."""
    return any(
        base.__name__ == class_name and f"{base.__module__}.".startswith(f"{package}.")
        for base in type(value).__mro__
    )


@cache
def mixed(mixin: Any, base: Any) -> Any:
    """A subclass of a library's class that goes by the same name."""
    if issubclass(base, mixin):
        return base
    return type(base)(base.__name__, (mixin, base), {"__module__": base.__module__})


def recast(value: Any, mixin: type) -> Any:
    """A shallow copy, of a subclass with the mixin."""
    copy = object.__new__(mixed(mixin, value.__class__))
    copy.__dict__.update(vars(value))
    return copy


class Borrowed:
    def __del__(self) -> None:
        """The connections are the original's, which closes them when it is dropped in turn."""


def borrowed(client: object, binding: Binding) -> Any:
    """A copy that shares the client's connections, and keeps it alive."""
    copy = recast(client, Borrowed)
    copy.__dict__.update(_resilience=binding, _resilience_original=client)
    return copy
