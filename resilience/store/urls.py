"""Chooses the store from what the user gave."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from platformdirs import user_state_path
from redis.connection import URL_QUERY_ARGUMENT_PARSERS, parse_url

from resilience.core.process import serverless_host
from resilience.store.addresses import Address, SentinelServers, Servers
from resilience.store.base import Store
from resilience.store.embedded import EmbeddedStore
from resilience.store.redis import RedisStore

_REDIS_URL = re.compile(
    r"(?P<scheme>rediss?|unix)(?:\+(?P<layout>sentinel|cluster))?://(?P<login>[^/?#]*@)?"
    r"(?P<hosts>[^/?#@]*)(?P<path>[^?#@]*)(?P<query>\?[^#]*)?",
    re.IGNORECASE,
)
_URL_OPTIONS = (
    *URL_QUERY_ARGUMENT_PARSERS,
    *("username", "password", "sentinel_username", "sentinel_password", "client_name", "ssl_"),
    *("decode_responses", "encoding"),
)


def state_folder() -> Path:
    return user_state_path("llm-resilience", appauthor=False)


def open_store(store: Any, timeout: float) -> Store:
    """A store from a URL or a redis-py client. Nothing connects until it is first used."""
    if store is None:
        default = "memory://" if serverless_host() else f"sqlite:///{state_folder() / 'store.db'}"
        store = os.environ.get("RESILIENCE_STORE") or default
    if not isinstance(store, str):
        return RedisStore(_from_client(store, timeout), timeout)
    url = store.strip()
    if url == "memory://":
        return EmbeddedStore(None)
    if url.startswith("sqlite:///") and (path := url.removeprefix("sqlite:///")):
        return EmbeddedStore(None if path == ":memory:" else Path(path).expanduser().resolve())
    # The URL may hold a password, so no error quotes it.
    if not url.lower().startswith(("redis:", "rediss:", "redis+", "rediss+", "unix:")):
        raise ValueError(
            "store must be a redis-py client, or a URL that starts with redis://, rediss://, "
            "redis+sentinel://, redis+cluster://, unix://, sqlite:/// or memory://."
        )
    try:
        return RedisStore(_from_url(url, timeout), timeout)
    except (ValueError, TypeError, redis.RedisError):
        pass
    raise ValueError(
        "The store's URL cannot be read. Write redis://user:password@host:6379/0, "
        "redis+cluster://host:6379,host:6379 or redis+sentinel://host:26379,host:26379/service/0, "
        "with rediss for TLS, only redis-py's options after '?', and the password percent-encoded."
    )


def _from_url(url: str, timeout: float) -> Servers:
    parts = _REDIS_URL.fullmatch(url)
    if parts is None:
        raise ValueError
    scheme, layout, login, hosts, path, query = parts.groups("")
    sentinel, service = layout.lower() == "sentinel", ""
    if sentinel:
        _, service, *rest = path.split("/", 2)
        path = "/" + "".join(rest)
    options: dict[str, Any] = parse_url(f"{scheme}://{login}{path}{query}")  # type: ignore[no-untyped-call]
    names = (pair.partition("=")[0] for pair in query[1:].split("&") if pair)
    if not all(name.startswith(_URL_OPTIONS) for name in names) or (sentinel and not service):
        raise ValueError
    if scheme.lower() != "unix" and not re.fullmatch(r"/?\d*/?", path):
        raise ValueError
    if scheme.lower() != "rediss" and any(name.startswith("ssl_") for name in options):
        raise ValueError
    addresses = [_address(host, 26379 if sentinel else 6379) for host in hosts.split(",")]
    if not sentinel:
        if len(addresses) > 1 and not layout:
            raise ValueError
        return Servers(addresses, options, cluster=bool(layout))
    asking = options | {name: options.get(f"sentinel_{name}") for name in ("username", "password")}
    return SentinelServers(addresses, unquote(service), options, asking | {"db": 0}, timeout)


def _address(text: str, default_port: int) -> Address:
    parts = urlsplit(f"//{text}")
    return parts.hostname or "localhost", parts.port or default_port


def _from_client(client: Any, timeout: float) -> Servers:
    """The client's addresses and credentials. Its own connections are left to its owner."""
    if isinstance(client, redis.RedisCluster | redis.asyncio.RedisCluster):
        nodes = client.nodes_manager
        return Servers(
            [(node.host, int(node.port)) for node in nodes.startup_nodes.values()],
            {**client.get_connection_kwargs(), "redis_connect_func": None},
            cluster=True,
            remap=nodes.address_remap,
        )
    if not isinstance(client, redis.Redis | redis.asyncio.Redis):
        raise TypeError(
            f"store must be a URL or a redis-py client, not {type(client).__name__}. For "
            "Sentinel, give the client that master_for() returns."
        )
    pool: Any = client.connection_pool
    options = {**pool.connection_kwargs, "connection_class": pool.connection_class}
    if not hasattr(pool, "sentinel_manager"):
        return Servers([_address_of(pool)], options)
    manager = pool.sentinel_manager
    return SentinelServers(
        [_address_of(each.connection_pool) for each in manager.sentinels],
        pool.service_name,
        options,
        manager.sentinel_kwargs,
        timeout,
        min_other_sentinels=manager.min_other_sentinels,
        force_master_ip=manager._force_master_ip,
    )


def _address_of(pool: Any) -> Address:
    options = pool.connection_kwargs
    return options.get("host", "localhost"), int(options.get("port", 6379))
