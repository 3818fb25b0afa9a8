"""Real servers on free loopback ports, for the tests, the benchmark and the soak."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=10, what="the condition"):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what}.")
        time.sleep(0.01)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def redis_program():
    return os.environ.get("REDIS_SERVER") or "redis-server"


class RedisServer:
    """A redis-server with a folder of its own. As a context manager, it starts and cleans up.

    `args` follow the defaults on the command line, so they win: `RedisServer("--appendonly",
    "yes")` keeps its data across `restart()`, and a plain one comes back empty. `config` is the
    text of a configuration file, which a Sentinel needs. To test another server, such as Valkey,
    name its program in REDIS_SERVER.
    """

    def __init__(self, *args, port=None, config="", executable=None):
        executable = executable or redis_program()
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="redis-"))
        self.process = None
        (self.folder / "redis.conf").write_text(config)
        self._log = self.folder / "redis.log"
        self._command = [
            *(executable, self.folder / "redis.conf", "--bind", "127.0.0.1"),
            *("--port", self.port, "--dir", self.folder, "--save", ""),
            *args,
        ]

    @property
    def pid(self):
        return self.process.pid

    def start(self):
        """Returns once it takes connections."""
        command = [str(word) for word in self._command]
        if not shutil.which(command[0]):
            raise AssertionError(f"{command[0]} is not on PATH. `make test` installs Redis.")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        wait_until(self._is_ready, what="Redis to start")
        return self

    def _is_ready(self):
        log = self._log.read_text()
        if self.process.poll() is not None:
            raise AssertionError(f"Redis did not start:\n{self._log.read_text()}")
        loaded = "ready to accept connections" in log.lower() or "Sentinel ID is" in log
        return loaded and is_listening(self.port)

    def stop(self):
        """Shut down cleanly."""
        self._end(signal.SIGTERM)

    def kill(self):
        self._end(signal.SIGKILL)

    def _end(self, how):
        if self.process is not None:
            self.process.send_signal(how)
            self.thaw()
            self.process.wait(10)

    def freeze(self):
        """Stop answering, with every connection left open."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def restart(self):
        self.stop()
        self.start()

    def client(self, **options):
        import redis

        return redis.Redis(host="127.0.0.1", port=self.port, **options)

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info):
        self.close()


@contextlib.contextmanager
def redis_with_sentinel(password):
    """Gives a Sentinel that watches the service "main", its master, and its replica."""
    login = ("--requirepass", password, "--masterauth", password, "--repl-diskless-sync-delay", 0)
    with (
        RedisServer(*login) as master,
        RedisServer(*login, "--replicaof", "127.0.0.1", master.port) as replica,
    ):
        with replica.client(password=password) as client:
            wait_until(lambda: client.info()["master_link_status"] == "up", what="the replica")
        config = (
            f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
            f"sentinel auth-pass main {password}\n"
            "sentinel down-after-milliseconds main 1000\n"
            "sentinel failover-timeout main 2000\n"
        )
        with RedisServer("--sentinel", config=config) as sentinel, sentinel.client() as client:
            wait_until(
                lambda: any(
                    each["slave-repl-offset"] >= 0 and each["master-link-status"] == "ok"
                    for each in client.sentinel_slaves("main")
                ),
                what="Sentinel to find the replica",
            )
            yield sentinel, master, replica


@contextlib.contextmanager
def redis_cluster(shards):
    """Gives the nodes of a Cluster, each with an equal range of the slots."""
    with contextlib.ExitStack() as cleanup:
        nodes, buses = [], [free_port() for _ in range(shards)]
        for index, bus in enumerate(buses):
            node = RedisServer("--cluster-enabled", "yes", "--cluster-port", bus)
            nodes.append(cleanup.enter_context(node))
            first, last = index * 16384 // shards, (index + 1) * 16384 // shards - 1
            with node.client() as client:
                client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last)
                client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
                for other, its_bus in zip(nodes[:-1], buses, strict=False):
                    client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, its_bus)
        for node in nodes:
            with node.client() as client:
                wait_until(
                    lambda: b"cluster_state:ok" in client.execute_command("CLUSTER", "INFO"),
                    what="the Cluster to form",
                )
        yield nodes


class PostgresServer:
    """A PostgreSQL cluster in a temporary folder, for the length of a `with` block."""

    def __init__(self):
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None

    def start(self):
        settings = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "--log", self.folder / "log", "-o", settings)

    def stop(self):
        self._run("pg_ctl", "stop", "--mode", "fast")

    def create_database(self):
        """The URL of a new database."""
        import psycopg

        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"

    def _run(self, program, *args):
        command = [_postgres_program(program), "-D", self.folder / "data", *args]
        done = subprocess.run(
            command, user=self._user, cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{program} failed:\n{done.stdout}{done.stderr}"

    def __enter__(self):
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        self.start()
        return self

    def __exit__(self, *exc_info):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


def _postgres_program(name):
    """Debian and Homebrew keep the server's programs off PATH."""
    places = ("usr/lib/postgresql/*", "opt/homebrew/opt/postgresql*", "usr/local/opt/postgresql*")
    installed = [path for place in places for path in Path("/").glob(f"{place}/bin/{name}")]
    found = shutil.which(name) or max(installed, default=None)
    assert found, f"PostgreSQL's {name} was not found. `make test` installs it."
    return found
