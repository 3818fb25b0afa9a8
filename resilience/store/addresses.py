"""Finds the Redis server that holds a namespace: alone, behind Sentinel, or in a Cluster."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

Address = tuple[str, int]

_KEPT_OPTIONS = (
    *("db", "username", "password", "credential_provider", "client_name", "path"),
    *("redis_connect_func", "socket_keepalive", "ssl_"),
)
_LOOPBACK = {"localhost": "127.0.0.1", "::1": "127.0.0.1"}


class Servers:
    """Tries its addresses in order. A Cluster's nodes redirect to the one that has our slot."""

    def __init__(
        self,
        addresses: Iterable[Address],
        options: Mapping[str, Any],
        *,
        cluster: bool = False,
        remap: Callable[[Address], Address] | None = None,
    ) -> None:
        self.cluster = cluster
        self._seeds = self._addresses = list(addresses)
        self._remap = remap or (lambda address: address)
        self._options = _kept(options)
        self._kind: Any = redis.SSLConnection if _uses_tls(options) else redis.Connection
        if "path" in options:
            self._kind = redis.UnixDomainSocketConnection
            self.name = f"unix://{options['path']}?db={options.get('db') or 0}"
        else:
            self.name = f"redis://{_listed(self._seeds)}/{options.get('db') or 0}"
        self._connection(self._seeds[0], 1)  # so that a wrong option is an error now

    def connect(self, timeout: float) -> Any:
        """A redis-py connection that has logged in."""
        *others, last = self._candidates()
        for address in others:
            try:
                return self._connect(address, timeout)
            except (redis.ConnectionError, redis.TimeoutError):
                continue
        return self._connect(last, timeout)

    def redirect(self, target: str) -> None:
        """Follow a MOVED reply."""
        self.cluster = True
        host, _, port = target.rpartition(":")
        address = self._node(host, port)
        self._addresses = [address, *(each for each in self._addresses if each != address)]

    def learn(self, slots: list[Any]) -> None:
        """Note the nodes in a reply to CLUSTER SLOTS, to have others to ask when ours fails."""
        nodes = [self._node(*node[:2]) for shard in slots for node in shard[2:]]
        self._addresses = list(dict.fromkeys([self._addresses[0], *nodes, *self._seeds]))

    def rotate(self) -> None:
        first, *rest = self._addresses
        self._addresses = [*rest, first]

    def has_moved(self) -> bool:
        """Whether the server that we use has been replaced without knowing it yet."""
        return False

    def close(self) -> None:
        """Release the connections that finding a server needs."""

    def without_secrets(self, text: str) -> str:
        password = self._options.get("password")
        return text.replace(password, "***") if isinstance(password, str) and password else text

    def _candidates(self) -> list[Address]:
        return self._addresses

    def _node(self, host: str | None, port: str | int) -> Address:
        return self._remap((host or self._addresses[0][0], int(port)))

    def _connect(self, address: Address, timeout: float) -> Any:
        connection = self._connection(address, timeout)
        connection.connect()
        return connection

    def _connection(self, address: Address, timeout: float) -> Any:
        place = {} if "path" in self._options else {"host": address[0], "port": address[1]}
        return self._kind(**place, **self._options, **_strict(timeout))


class SentinelServers(Servers):
    def __init__(
        self,
        sentinels: Iterable[Address],
        service: str,
        options: Mapping[str, Any],
        sentinel_options: Mapping[str, Any],
        timeout: float,
        **choosing: Any,
    ) -> None:
        super().__init__(sentinels, options)
        self.name = f"redis+sentinel://{_listed(self._seeds)}/{service}/{options.get('db') or 0}"
        asking = _kept(sentinel_options) | _strict(timeout) | {"ssl": _uses_tls(sentinel_options)}
        self._sentinel: Any = redis.Sentinel(self._seeds, sentinel_kwargs=asking, **choosing)
        self._service = service
        self._master: Address | None = None

    def has_moved(self) -> bool:
        before = self._master
        try:
            return [before] != self._candidates()
        except redis.RedisError:
            return False

    def close(self) -> None:
        for client in self._sentinel.sentinels:
            client.connection_pool.disconnect()

    def _candidates(self) -> list[Address]:
        try:
            master = self._master = self._sentinel.discover_master(self._service)
        except redis.RedisError:
            if self._master is None:
                raise
            master = self._master  # With no sentinel to ask, there has been no failover either.
        return [master]


def _kept(options: Mapping[str, Any]) -> dict[str, Any]:
    """How to reach a server and log in. Timeouts, retries and reply formats are ours to choose."""
    return {
        name: value
        for name, value in options.items()
        if name.startswith(_KEPT_OPTIONS)
        and value is not None
        and (_uses_tls(options) or not name.startswith("ssl_"))
    }


def _strict(timeout: float) -> dict[str, Any]:
    return {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        "driver_info": None,
    }


def _uses_tls(options: Mapping[str, Any]) -> bool:
    kinds = options.get("connection_class", object).__mro__
    return bool(options.get("ssl")) or any(kind.__name__ == "SSLConnection" for kind in kinds)


def _listed(addresses: Iterable[Address]) -> str:
    names = {f"{_LOOPBACK.get(host.lower(), host.lower())}:{port}" for host, port in addresses}
    return ",".join(sorted(names))
