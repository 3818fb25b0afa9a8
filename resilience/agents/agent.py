"""`Agent`: a model's settings, parameters, prompts and output, declared as a class."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from difflib import get_close_matches
from functools import partial
from typing import Any, ClassVar, Literal, overload

from pydantic import BaseModel, ValidationError

from budgets.options import Duration
from resilience.agents import exchange
from resilience.agents.attachments import Attachments, parts_for
from resilience.agents.errors import InputError, OutputError
from resilience.agents.parameters import Parameters, filled, problems
from resilience.agents.prepared import Prepared, checked_settings, text_of
from resilience.agents.results import DryRun, Result
from resilience.agents.settings import AgentSettings, usual_stack
from resilience.core.port import ASYNCIO, BLOCKING, Port, drive
from resilience.core.records import last_call
from resilience.core.route import Target
from resilience.core.scope import context
from resilience.gates.breaker import Breaker
from resilience.middleware.cache import Cache
from resilience.middleware.fallback import Fallback
from resilience.middleware.retry import Retry
from resilience.stack import Stack

_SETTINGS = tuple(AgentSettings.model_fields)
_PROMPTS = ("system_prompt", "user_prompt")
_DECLARED = (*_SETTINGS, *_PROMPTS, "stack", "schema")
_CALL_OPTIONS = ("dry_run", "skip_cache", "attachments", "on_chunk")
_MAX_STACKS = 16


class Agent:
    """Subclass it. Attributes with these names are settings; other annotated ones are parameters.

    A prompt is a template, in which `{name}` is a parameter, or a method that gives the text.
    """

    stack: ClassVar[Stack | None] = None
    schema: ClassVar[type[BaseModel] | None] = None
    system_prompt: ClassVar[Any] = None
    user_prompt: ClassVar[Any] = None

    model: ClassVar[str]
    temperature: ClassVar[float | None]
    max_tokens: ClassVar[int | None]
    client: ClassVar[Any]
    params: ClassVar[Mapping[str, Any]]
    version: ClassVar[str | float | None]
    timeout: ClassVar[Duration | None]
    total_timeout: ClassVar[Duration | None]
    cache: ClassVar[bool | Duration | Cache | None]
    streaming: ClassVar[bool]
    retries: ClassVar[int | Retry | None]
    fallback_models: ClassVar[Sequence[str | Target] | Fallback | None]
    breaker: ClassVar[bool | Breaker | None]

    _parameters: ClassVar[Parameters | None] = None
    _prepared: ClassVar[dict[Stack, tuple[Any, Prepared]]] = {}

    def __init_subclass__(cls) -> None:
        cls._parameters, cls._prepared = None, {}
        _check_class(cls)

    def __init__(self, /, **parameters: Any) -> None:
        self.__dict__.update(parameters_of(type(self)).checked(parameters))
        for name in ("call", "acall"):  # or these, as class methods, would drop the parameters
            self.__dict__[name] = partial(getattr(type(self), name), **parameters)

    def process_response(self, content: Any) -> Any:
        """Makes the result's `content` from the reply's text, or from the parsed schema."""
        return content

    def metadata(self) -> Mapping[str, Any] | None:
        """What to add to the call's record."""
        return None

    def cache_key(self) -> Any:
        """Override it to give what stands for the prompts in the cache, or None not to cache."""

    @overload
    @classmethod
    def call(cls, /, *first: Any, dry_run: Literal[False] = False, **given: Any) -> Result: ...

    @overload
    @classmethod
    def call(cls, /, *first: Any, dry_run: Literal[True], **given: Any) -> DryRun: ...

    @classmethod
    def call(cls, /, *first: Any, **given: Any) -> Any:
        """Call the model. Give the parameters by name; the first may go without.

        The options are `dry_run`, `skip_cache`, `attachments` (paths or URLs) and `on_chunk`.
        """
        return drive(call_agent(cls, BLOCKING, *first, **given))

    @overload
    @classmethod
    async def acall(
        cls, /, *first: Any, dry_run: Literal[False] = False, **given: Any
    ) -> Result: ...

    @overload
    @classmethod
    async def acall(cls, /, *first: Any, dry_run: Literal[True], **given: Any) -> DryRun: ...

    @classmethod
    async def acall(cls, /, *first: Any, **given: Any) -> Any:
        return await call_agent(cls, ASYNCIO, *first, **given)


def _declared(agent: type[Agent]) -> dict[str, Any]:
    return {name: getattr(agent, name) for name in _SETTINGS if hasattr(agent, name)}


def _check_class(agent: type[Agent]) -> None:
    owner, annotated = agent.__name__, inspect.get_annotations(agent)
    for name in annotated:
        is_setting = name in _DECLARED and name in vars(agent)
        if not is_setting and (name in (*_DECLARED, *_CALL_OPTIONS) or hasattr(Agent, name)):
            raise InputError(f"{owner} cannot have a parameter named {name!r}: agents use it.")
    known = {
        *_DECLARED,
        *(name for base in agent.__mro__ for name in inspect.get_annotations(base)),
    }
    for name, value in vars(agent).items():
        if name[0] != "_" and name not in known and not hasattr(value, "__get__"):
            for close in get_close_matches(name, _DECLARED, n=1, cutoff=0.85):
                raise InputError(
                    f"{owner} has no setting {name!r}. Did you mean {close!r}? "
                    "Annotate a parameter with its type, and a constant with ClassVar."
                )
    checked_settings(owner, _declared(agent))
    schema: Any = agent.schema
    if not (schema is None or (isinstance(schema, type) and issubclass(schema, BaseModel))):
        raise InputError(f"{owner}.schema must be a pydantic model's class, not {schema!r:.80}.")


def parameters_of(agent: type[Agent]) -> Parameters:
    # Made at first use, when the names in its annotations all exist.
    if agent._parameters is None:
        parameters = Parameters(agent, _DECLARED)
        for setting in _PROMPTS:
            if isinstance(template := getattr(agent, setting), str):
                parameters.check_template(template, setting)
        agent._parameters = parameters
    return agent._parameters


def prepared_for(agent: type[Agent]) -> Prepared:
    stack, declared = agent.stack or usual_stack(), _declared(agent)
    if not isinstance(stack, Stack):
        raise InputError(f"{agent.__name__}.stack must be a Stack, not {type(stack).__name__}.")
    sources = (declared, agent.schema, stack.layers, stack.agent_defaults)
    made_from, prepared = agent._prepared.get(stack, (None, None))
    if prepared is None or made_from != sources:
        if agent.user_prompt is None:
            raise InputError(
                f'{agent.__name__} has no user_prompt, as in user_prompt = "{{text}}".'
            )
        if len(agent._prepared) >= _MAX_STACKS:
            agent._prepared.clear()
        own_key = agent.cache_key is not Agent.cache_key
        prepared = Prepared(agent.__name__, stack, declared, agent.schema, own_key)
        # Threads that race here must end up with one, or they would not share requests.
        made_from, prepared = agent._prepared.setdefault(stack, made := (sources, prepared))
        if made_from != sources:
            _, prepared = agent._prepared[stack] = made
    return prepared


async def call_agent(
    kind: type[Agent],
    port: Port,
    /,
    *first: Any,
    dry_run: bool = False,
    skip_cache: bool = False,
    attachments: Attachments | None = None,
    on_chunk: Callable[[str], Any] | None = None,
    **given: Any,
) -> Any:
    agent, prepared = kind(**_named(kind, first, given)), prepared_for(kind)
    if not (on_chunk is None or callable(on_chunk)):
        raise InputError(f"on_chunk must be a function, not {type(on_chunk).__name__}.")
    parts = await port.offload(partial(parts_for, attachments)) if attachments else []
    system, user = [await _prompt(agent, setting, port) for setting in _PROMPTS]
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    content = [{"type": "text", "text": user}, *parts] if parts else user
    messages.append({"role": "user", "content": content})

    with context(metadata=await port.result(agent.metadata()), **prepared.labels):
        if dry_run:
            quotes = await port.offload(partial(prepared.quotes, messages))
            return DryRun(prepared.model, system or None, user, messages, *quotes)
        key = await port.result(agent.cache_key())
        key = None if key is None else (kind.__module__, kind.__qualname__, key, parts)
        this = exchange.Exchange(on_chunk, key)
        complete = prepared.stack.acompletion if port.is_async else prepared.stack.completion
        token = exchange.current.set(this)
        try:
            with Cache.skip() if skip_cache else nullcontext():
                reply = await port.result(complete(prepared.model, messages, **prepared.request))
        finally:
            exchange.current.reset(token)
    return await _result(agent, prepared, this, text_of(reply), port)


def _named(kind: type[Agent], first: tuple[Any, ...], given: dict[str, Any]) -> dict[str, Any]:
    if not first:
        return given
    parameters = parameters_of(kind)
    names = parameters.required or parameters.names
    if first[1:] or not names or names[0] in given:
        raise InputError(f"Give {kind.__name__} its parameters by name: {parameters.names}.")
    return {names[0]: first[0], **given}


async def _prompt(agent: Agent, setting: str, port: Port) -> str:
    prompt = getattr(type(agent), setting)
    if prompt is None or isinstance(prompt, str):
        return filled(prompt or "", vars(agent))
    prompt = getattr(agent, setting)
    text = await port.result(prompt() if callable(prompt) else prompt)
    if not isinstance(text, str) and (text is not None or setting == "user_prompt"):
        owner = type(agent).__name__
        raise InputError(f"{owner}.{setting} must give text, not {type(text).__name__}.")
    return text or ""


async def _result(
    agent: Agent, prepared: Prepared, this: exchange.Exchange, text: str, port: Port
) -> Result:
    record = this.record or last_call()  # A cache in another stack, around this one, answered.
    assert record is not None
    if this.on_chunk is not None and text and not this.delivered:
        await port.result(this.on_chunk(text))  # A cached reply comes in one piece.
    try:
        content = prepared.parse(text)
    except ValidationError as invalid:
        cut = " It was cut at its output limit." if record.finish_reason == "length" else ""
        raise OutputError(
            f"The reply of {record.chosen_model} does not fit the schema of "
            f"{type(agent).__name__}. {problems(invalid)}.{cut}",
            record=record,
            text=text,
        ) from None
    return Result(await port.result(agent.process_response(content)), text, record)
