"""Real Redis deployments on free loopback ports. Each is a context manager with a `url`.

with RedisServer() as server:
    client = Client(server.url)
    server.call("SCRIPT", "FLUSH")
"""

import itertools
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import redis
import trustme
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness.waiting import DEADLINE
from worker.launch import embedded_redis_main

HOST = "127.0.0.1"
_SLOT_RANGES = ((0, 5460), (5461, 10922), (10923, 16383))


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def wait_for(condition):
    """Block until a condition holds. A server that is not up yet counts as false."""
    end = time.monotonic() + DEADLINE
    while time.monotonic() < end:
        with suppress(redis.RedisError):
            if result := condition():
                return result
        time.sleep(0.01)
    raise TimeoutError("Redis did not reach the expected state.")


class RedisServer:
    """`settings` are lines of redis.conf. It can be killed, and started again on its port and files."""

    def __init__(self, *settings, password=None, tls=False, aof=False, sentinel=False):
        self.port = None
        self.process = None
        self._settings = settings
        self._password, self._tls, self._aof, self._sentinel = password, tls, aof, sentinel

    @property
    def url(self):
        login = f":{self._password}@" if self._password else ""
        if self._tls:
            return f"rediss://{login}{HOST}:{self.port}?ssl_ca_certs={self._folder}/ca.pem"
        return f"redis://{login}{HOST}:{self.port}"

    def __enter__(self):
        if shutil.which("redis-server") is None:
            pytest.skip("redis-server is not installed")
        self._folder = Path(tempfile.mkdtemp(prefix="redis-"))
        try:
            # Another process can take a free port before Redis does.
            for tries_left in (2, 1, 0):
                self.port = free_port()
                self._configure()
                try:
                    self.start()
                    break
                except ChildProcessError:
                    if not tries_left:
                        raise
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self):
        command = ["redis-server", self._folder / "redis.conf", *["--sentinel"] * self._sentinel]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL)

        def is_up():
            if self.process.poll() is not None:
                raise ChildProcessError((self._folder / "log").read_text())
            return self.info("server")["process_id"] == self.process.pid and self.call("PING")

        wait_for(is_up)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def call(self, *command):
        options = {"decode_responses": True, "protocol": 2, "retry": Retry(NoBackoff(), 0)}
        url = self.url.removesuffix("?script_flags=no")
        with redis.Redis.from_url(url, socket_timeout=DEADLINE, **options) as connection:
            return connection.execute_command(*command)

    def info(self, section):
        return self.call("INFO", section)

    def keys(self, pattern="*"):
        return sorted(self.call("KEYS", pattern))

    def drop_connections(self):
        for kind in ("normal", "pubsub"):
            self.call("CLIENT", "KILL", "TYPE", kind)

    def _configure(self):
        lines = [f"bind {HOST}", f"dir {self._folder}", "logfile log", f"port {self.port * (not self._tls)}"]
        if not self._sentinel:
            lines += ['save ""', "repl-diskless-sync-delay 0"]
        if self._aof:
            # With `everysec`, a busy disk delays writes, and a kill then loses some that were confirmed.
            lines += ["appendonly yes", "appendfsync no"]
        if self._password:
            lines += [f"requirepass {self._password}", f"masterauth {self._password}"]
        if self._tls:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(self._folder / "ca.pem")
            authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(
                self._folder / "server.pem"
            )
            lines += [f"tls-port {self.port}", "tls-auth-clients no"]
            lines += ["tls-cert-file server.pem", "tls-key-file server.pem"]
        lines += [line.format(spare_port=free_port()) for line in self._settings]
        (self._folder / "redis.conf").write_text("\n".join(lines) + "\n")


class _Deployment:
    def __enter__(self):
        with ExitStack() as stack:
            self._start(stack.enter_context)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()


class RedisSentinel(_Deployment):
    """A master, a replica and one Sentinel. `call` and its kin go to the current master."""

    NAME = "chat"

    def __init__(self, *, aof=False, down_after=5.0):
        self._aof, self._down_after = aof, down_after

    @property
    def url(self):
        return f"redis+sentinel://{HOST}:{self.sentinel.port}/{self.NAME}"

    @property
    def master(self):
        _, port = self.sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.NAME)
        return next(server for server in self.servers if server.port == int(port))

    @property
    def replica(self):
        master = self.master
        return next(server for server in self.servers if server is not master)

    @property
    def masters(self):
        return [self.master]

    def choose_master(self, dice):
        return self.master

    def call(self, *command):
        return self.master.call(*command)

    def keys(self, pattern="*"):
        return self.master.keys(pattern)

    def drop_connections(self):
        self.master.drop_connections()

    def fail_over(self, *, kill=False):
        """Promote the replica. Unless it is killed, the old master accepts writes until `rejoin`."""
        old = self.master
        wait_for(lambda: self.sentinel.call("SENTINEL", "FAILOVER", self.NAME))
        if kill:
            old.kill()
        wait_for(lambda: self.master is not old)

    def rejoin(self):
        """Make the other server a replica now. Sentinel would take ten seconds over it."""
        self.replica.call("REPLICAOF", HOST, self.master.port)
        self.wait_for_replica()

    def wait_for_replica(self):
        _wait_for_sync(self.master, self.replica)

    def _start(self, enter):
        master = enter(RedisServer(aof=self._aof))
        replica = enter(RedisServer(f"replicaof {HOST} {master.port}", aof=self._aof))
        self.servers = [master, replica]
        wait_for(lambda: replica.info("replication")["master_link_status"] == "up")
        settings = (
            f"sentinel monitor {self.NAME} {HOST} {master.port} 1",
            f"sentinel down-after-milliseconds {self.NAME} {round(self._down_after * 1000)}",
            f"sentinel failover-timeout {self.NAME} 3000",
        )
        self.sentinel = enter(RedisServer(*settings, sentinel=True))
        self.wait_for_replica()


class RedisCluster(_Deployment):
    """Three masters. `settings` are more lines of redis.conf."""

    def __init__(self, *settings, aof=False):
        self._settings = ("cluster-enabled yes", "cluster-port {spare_port}", *settings)
        self._aof = aof

    @property
    def url(self):
        return "redis+cluster://" + ",".join(f"{HOST}:{server.port}" for server in self.servers)

    def keys(self, pattern="*"):
        return sorted(key for server in self.servers for key in server.keys(pattern))

    def drop_connections(self):
        for server in self.servers:
            server.drop_connections()

    def master_of(self, key):
        return next(server for server in self.servers if server.keys(key))

    def holder_of(self, slot):
        """The master that was given this slot at the start."""
        return self.servers[next(index for index, (_, last) in enumerate(_SLOT_RANGES) if slot <= last)]

    def add_replica(self, master):
        replica = self._stack.enter_context(RedisServer(*self._settings, aof=self._aof))
        # Gossip is not enough: a replica that knows only its master when that dies keeps the cluster down.
        for server in self.servers:
            _meet(replica, server)
        wait_for(lambda: replica.call("CLUSTER", "REPLICATE", master.call("CLUSTER", "MYID")))
        _wait_for_sync(master, replica)
        wait_for(
            lambda: all(f":{replica.port}@" in server.call("CLUSTER", "NODES") for server in self.servers)
        )
        wait_for(lambda: "cluster_state:ok" in replica.call("CLUSTER", "INFO"))
        return replica

    def _start(self, enter):
        self.servers = [enter(RedisServer(*self._settings, aof=self._aof)) for _ in range(3)]
        for server, slots in zip(self.servers, _SLOT_RANGES, strict=True):
            # While equal epochs are being sorted out, a slot that moves can end up with no owner.
            server.call("CLUSTER", "SET-CONFIG-EPOCH", slots[1])
            server.call("CLUSTER", "ADDSLOTSRANGE", *slots)
        for server in self.servers[1:]:
            _meet(server, self.servers[0])
        wait_for(lambda: all("cluster_state:ok" in server.call("CLUSTER", "INFO") for server in self.servers))


class ReplicatedCluster(RedisCluster):
    """Three masters with a replica each, which fail over only when told to.

    It has the faults of `RedisSentinel`. They hit the shard of the master that was chosen last.
    """

    def __init__(self, *, aof=False):
        super().__init__("cluster-node-timeout 60000", "cluster-allow-replica-migration no", aof=aof)
        self._shard = 0

    @property
    def master(self):
        return self.servers[self._shard]

    @property
    def replica(self):
        return self._replicas[self._shard]

    @property
    def masters(self):
        return self.servers

    def choose_master(self, dice):
        self._shard = dice.randrange(len(self.servers))
        return self.master

    def call(self, *command):
        """The answers of all masters."""
        return [server.call(*command) for server in self.servers]

    def fail_over(self, *, kill=False):
        """Promote the replica. Unless it is killed, the old master accepts writes until it hears of that."""
        old, new = self.master, self.replica
        if kill:
            old.kill()
        new.call("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_for(lambda: new.info("replication")["role"] == "master")
        self.servers[self._shard], self._replicas[self._shard] = new, old

    def rejoin(self):
        self.wait_for_replica()

    def wait_for_replica(self):
        _wait_for_sync(self.master, self.replica)

    def __enter__(self):
        super().__enter__()
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._replicas = [self.add_replica(master) for master in self.servers]
            everyone = [*self.servers, *self._replicas]
            for replica, other in itertools.combinations(self._replicas, 2):
                _meet(replica, other)
            wait_for(lambda: all(len(it.call("CLUSTER NODES")) == len(everyone) for it in everyone))
            on_failure.pop_all()
        return self


def _wait_for_sync(master, replica):
    """A master calls its replica online once the data is sent, which is before it is loaded."""
    wait_for(lambda: replica.info("replication").get("master_link_status") == "up")
    wait_for(lambda: master.info("replication").get("slave0", {}).get("state") == "online")


def _meet(server, other):
    server.call("CLUSTER", "MEET", HOST, other.port, other.call("CONFIG GET", "cluster-port")["cluster-port"])


class FakeRedisServer(RedisServer):
    """fakeredis, served as the embedded queue serves it."""

    @property
    def url(self):
        return f"unix://{self._folder}/queue?script_flags=no"

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="redis-"))
        command = [sys.executable, "-P", embedded_redis_main.__file__, self._folder / "queue"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE)
        wait_for(lambda: self.call("PING"))
        return self

    def __exit__(self, *exc_info):
        self.process.communicate()
