"""TLS, ACL users, Sentinel and Cluster, by URL and by the user's own client."""

import logging
import re
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import redis
import redis.asyncio

from resilience import Breaker, Budget, RateLimit, Stack, StoreUnavailableError, context
from tests.calls import DIME, figures
from tests.servers import RedisServer, free_port, redis_cluster, redis_with_sentinel, wait_until
from tests.store.helpers import is_served, spender

ROOT = Path(__file__).parents[2]
BUDGET = Budget(daily=1000)
SECRET = "hunter2-canary"


def count_together(stacks):
    for stack in stacks:
        spender(stack)()
        stack.flush()
    assert figures(stacks[0]) == (len(stacks) * DIME, 0, 0)


def names(stacks):
    return {repr(stack) for stack in stacks}


def test_urls_and_clients_of_one_server_are_one_store(server, stack_on):
    place = {"host": "localhost", "port": server.port, "db": 3}
    stores = [
        f"{server.url}/3",
        f" REDIS://localhost:{server.port}?db=3&protocol=3&decode_responses=True&socket_timeout=9",
        redis.Redis(**place, protocol=3, decode_responses=True),
        redis.Redis(connection_pool=redis.BlockingConnectionPool(**place)),
        redis.asyncio.Redis(**place),
        redis.asyncio.from_url(f"{server.url}/3"),
    ]
    stacks = [stack_on(store, BUDGET) for store in stores]
    count_together(stacks)
    assert len(names(stacks)) == 1
    assert server.client().dbsize() == 0


def test_a_unix_socket(stack_on):
    with RedisServer("--unixsocket", "redis.sock") as server:
        path = str(server.folder / "redis.sock")
        stores = f"unix://{path}", redis.Redis(unix_socket_path=path)
        stacks = [stack_on(store, BUDGET) for store in stores]
        count_together(stacks)
        assert len(names(stacks)) == 1


async def test_tls(tmp_path, stack_on):
    key, cert, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    names = ("-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", cert)
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    files = ("--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert)
    trust = {"ssl_ca_certs": str(cert), "ssl_certfile": str(cert), "ssl_keyfile": str(key)}
    url = f"rediss://localhost:{port}"
    with RedisServer("--tls-port", port, *files):
        stores = [
            f"{url}?" + "&".join(map("=".join, trust.items())),
            redis.Redis(port=port, ssl=True, **trust),
            redis.asyncio.from_url(url, **trust),
        ]
        stacks = [stack_on(store, BUDGET, store_timeout=2) for store in stores]
        count_together(stacks)

        @stacks[0](model="ollama/free")
        async def on_a_loop():
            return "done"

        assert [await on_a_loop() for _ in range(3)] == ["done"] * 3
        with pytest.raises(StoreUnavailableError, match="certificate verify failed"):
            spender(stack_on(url, BUDGET, store_timeout=2))()


def documented_acl():
    (line,) = re.findall(r"ACL SETUSER .*?\n```", (ROOT / "docs/stores.md").read_text(), re.DOTALL)
    return line.removesuffix("```").replace("\\\n", " ").split()


def test_the_documented_acl_has_every_command_that_the_scripts_call():
    sources = [p for top in ("resilience", "budgets") for p in (ROOT / top).rglob("*.[lp][uy]*")]
    texts = (path.read_text() for path in sources if path.suffix in (".lua", ".py"))
    called = {name.lower() for text in texts for name in re.findall(r"call\('([A-Z]+)'", text)}
    allowed = {word[1:] for word in documented_acl() if word.startswith("+")}
    assert allowed - called == {"eval", "evalsha", "select", "cluster|slots"}
    assert called <= allowed


def test_an_acl_user_needs_only_what_is_documented(server, stack_on):
    admin, alerts = server.client(db=1), []
    admin.execute_command(*documented_acl())
    url = f"redis://resilience:PASSWORD@127.0.0.1:{server.port}/1"
    stack = stack_on(url, Breaker(), RateLimit(rpm=9), BUDGET, alerts=[alerts.append])
    spender(stack)()
    stack.budgets.set("daily", 5)
    admin.flushall()
    spender(stack)()

    assert figures(stack) == (2 * DIME, 0, 0)
    assert admin.acl_log() == []


@pytest.mark.parametrize("args", [("--requirepass", "other"), ("--rename-command", "AUTH", "")])
def test_a_refused_password_appears_nowhere(stack_on, caplog, args):
    caplog.set_level(logging.DEBUG)
    alerts = []
    with RedisServer(*args) as server:
        stack = stack_on(
            f"redis://:{SECRET}@127.0.0.1:{server.port}", BUDGET, alerts=[alerts.append]
        )
        with pytest.raises(StoreUnavailableError, match=str(server.port)) as raised:
            spender(stack)()
        wait_until(lambda: alerts)
        stack.close()
    error = raised.value
    seen = (error, error.__cause__, error.record.to_dict(), stack, alerts, alerts[0].details)
    assert SECRET not in repr(seen) + caplog.text


@pytest.mark.parametrize(
    "url",
    [
        f"redis://:{SECRET}/x@localhost",
        f"redis://user:12/{SECRET}@localhost",
        f"redis://user:12?{SECRET}@localhost",
        f"redis://:{SECRET}#x@localhost",
        f"redis://:{SECRET}",
        f"redis://:{SECRET}@localhost/zero",
        f"redis://:{SECRET}@localhost?ssl=true",
        f"rediss://:{SECRET}@localhost?ssl_nonsense=1",
        f"redis+sentinel://:{SECRET}@localhost",
        f"redis://:{SECRET}@localhost:1,localhost:2",
        f"mongodb://:{SECRET}@localhost",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(ValueError, match="URL") as raised:
        Stack(store=url)
    assert SECRET not in f"{raised.value} {raised.value.__context__}"


@pytest.mark.parametrize("how", ["crash", "planned"])
def test_sentinel_failover(stack_on, how):
    with redis_with_sentinel(SECRET) as (sentinel, master, replica):
        addresses = [("127.0.0.1", free_port()), ("127.0.0.1", sentinel.port)]
        stores = [
            f"redis+sentinel://:{SECRET}@{','.join(f'{h}:{p}' for h, p in addresses)}/main/2",
            redis.Sentinel(addresses, password=SECRET, db=2).master_for("main"),
            redis.asyncio.Sentinel(addresses).master_for("main", password=SECRET, db=2),
        ]
        stacks = [stack_on(store, BUDGET) for store in stores]
        count_together(stacks)
        assert len(names(stacks)) == 1

        master.kill() if how == "crash" else sentinel.client().sentinel_failover("main")
        promoted, spend, calls = replica.client(password=SECRET), spender(stacks[0]), 3

        def runs_on_the_new_master():
            nonlocal calls
            calls += is_served(spend)
            return "cmdstat_evalsha" in promoted.info("commandstats")

        wait_until(runs_on_the_new_master, timeout=15)
        direct = stack_on(f"redis://:{SECRET}@127.0.0.1:{replica.port}/2", BUDGET)
        wait_until(lambda: figures(direct) == (calls * DIME, 0, 0), timeout=3)
        for stack in *stacks, direct:
            stack.close()


@pytest.fixture(scope="module")
def cluster():
    with redis_cluster(3) as nodes:
        yield nodes


def test_a_cluster_by_any_node_or_client(cluster, stack_on):
    stores = [
        *(node.url for node in cluster),
        f"redis+cluster://127.0.0.1:{free_port()},127.0.0.1:{cluster[1].port}",
        redis.RedisCluster.from_url(cluster[0].url),
        redis.asyncio.RedisCluster.from_url(cluster[0].url),
    ]
    count_together([stack_on(store, BUDGET, namespace="{a}{b}") for store in stores])


def test_a_cluster_has_no_slot_errors_whatever_the_labels(cluster, stack_on):
    gates = (
        RateLimit(rpm=9999),
        BUDGET,
        Budget(daily=99, per="tenant"),
        Budget(total=999, per="model"),
    )
    stack = stack_on(cluster[0].url, Breaker(), *gates)
    spend = spender(stack)
    for number in range(1000):
        with context(tenant=("{%d}", "}%d{", "%d")[number % 3] % (number % 50)):
            spend()
    assert figures(stack, model="gpt-4o") == (100, 0, 0)


def test_resharding_under_traffic_loses_nothing(cluster, stack_on):
    alerts, served, stop = [], [], threading.Event()
    budgets = BUDGET, Budget(daily=99, per="tenant")
    stack = stack_on(cluster[0].url, *budgets, namespace="moving", alerts=[alerts.append])
    spend, clients = spender(stack, cost=DIME / 100), {node.port: node.client() for node in cluster}

    def traffic():
        while not stop.wait(0.002):
            with context(tenant=len(served) % 20):
                served.append(is_served(spend))

    def command(port, *words):
        return clients[port].execute_command("CLUSTER", *words)

    slot = command(cluster[0].port, "KEYSLOT", "moving")
    thread = threading.Thread(target=traffic)
    thread.start()
    try:
        wait_until(lambda: len(served) > 40)
        (source,) = (port for port in clients if command(port, "COUNTKEYSINSLOT", slot))
        target = min(clients.keys() - {source})
        command(target, "SETSLOT", slot, "IMPORTING", command(source, "MYID"))
        command(source, "SETSLOT", slot, "MIGRATING", command(target, "MYID"))
        while keys := command(source, "GETKEYSINSLOT", slot, 10):
            clients[source].migrate("127.0.0.1", target, keys, 0, 5000)
            time.sleep(0.005)
        for port in target, source:
            command(port, "SETSLOT", slot, "NODE", command(target, "MYID"))
        before = len(served)
        wait_until(lambda: sum(served[before:]) > 20)
    finally:
        stop.set()
        thread.join()

    total, *tenants = stack.budgets.status()
    assert (total.spent, total.held) == (sum(served) * DIME / 100, 0)
    assert sum(each.spent for each in tenants) == total.spent
    assert "store_restored" not in [alert.kind for alert in alerts]


def test_a_cluster_fails_over_to_a_node_that_was_never_named(stack_on):
    bus = free_port()
    clustered = ("--cluster-enabled", "yes", "--repl-diskless-sync-delay", 0, "--cluster-port")
    with RedisServer(*clustered, bus) as master, RedisServer(*clustered, free_port()) as replica:
        first, second = (partial(s.client().execute_command, "CLUSTER") for s in (master, replica))
        first("ADDSLOTSRANGE", 0, 16383)
        second("MEET", "127.0.0.1", master.port, bus)
        wait_until(lambda: second("SLOTS"))
        second("REPLICATE", first("MYID"))
        wait_until(lambda: b"cluster_state:ok" in first("INFO"))
        wait_until(lambda: replica.client().info()["master_link_status"] == "up")
        wait_until(lambda: master.client().set("k", 1) and len(first("SLOTS")[0]) == 4)
        master.client().config_resetstat()
        stack = stack_on(f"redis+cluster://127.0.0.1:{master.port}", BUDGET)
        count_together([stack])
        wait_until(lambda: "cmdstat_cluster|slots" in master.client().info("commandstats"))
        time.sleep(0.1)

        master.kill()
        second("FAILOVER", "TAKEOVER")

        wait_until(lambda: is_served(spender(stack)), timeout=5)
        assert figures(stack) == (2 * DIME, 0, 0)
        stack.close()
