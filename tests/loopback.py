"""Keeps this process, and the environment of its children, away from the network and real keys."""

import ipaddress
import os
import re
import sys

_SETTINGS = re.compile(
    r"(RESILIENCE|OPENAI|AZURE|ANTHROPIC|GOOGLE|GEMINI|VERTEX|VERTEXAI|AWS|LITELLM|LANGSMITH"
    r"|LANGCHAIN|OTEL|PROMETHEUS)_.*|.*_API_KEY|(HTTP|HTTPS|ALL)_PROXY",
    re.IGNORECASE,
)
_ADDRESS_EVENTS = {"socket.connect", "socket.sendto"}
_LOOKUP_EVENTS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}

blocked = []
"""The hosts that something tried to reach. Libraries swallow errors, so tests check this too."""


class OutsideLoopbackError(OSError):
    pass


def clean_environment():
    for name in list(filter(_SETTINGS.fullmatch, os.environ)):
        del os.environ[name]
    os.environ.update(
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        LITELLM_MODE="PRODUCTION",  # or it would load a developer's .env
        AWS_EC2_METADATA_DISABLED="true",
        OPENAI_AGENTS_DISABLE_TRACING="1",
    )


def install_guard():
    """Refuse every connection and name lookup that leaves loopback, before it is made."""
    sys.addaudithook(audit)


def audit(event, args):
    if event in _LOOKUP_EVENTS:
        _check(args[0])
    elif event in _ADDRESS_EVENTS and isinstance(args[1], tuple):
        _check(args[1][0])


def _check(host):
    name = host.decode() if isinstance(host, bytes) else host
    if not _is_loopback(name):
        blocked.append(name)
        raise OutsideLoopbackError(f"Tests may reach only loopback, not {name!r}.")


def _is_loopback(name):
    try:
        return name in (None, "", "localhost") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
