"""Real `redis-server` processes on loopback. To test another build, such as Valkey, put it first on PATH."""

import random
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from support import needs

SLOTS = 16384


# Below the range that the kernel hands out, where any connection could take the port of a server that is restarting.
_ports = iter(random.SystemRandom().sample(range(20000, 32000), 1000))


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_ports))) as listener:
            return listener.getsockname()[1]


def wait_until(condition, seconds=20):
    """For the state of another process, which sends no event."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


class RedisServer:
    def __init__(self, folder, password=None, **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.admin = redis.Redis("127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 1))
        settings = {"port": self.port, "bind": "127.0.0.1", "dir": folder, "save": "", "logfile": "log"} | settings
        if password:
            settings["requirepass"] = password
        self._command = [needs("redis-server")]
        for name, value in settings.items():
            self._command += [f"--{name.replace('_', '-')}", *str(value).split(" ")]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.admin.close()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def _answers(self):
        assert self.process.poll() is None, f"redis-server exited; see {self.folder / 'log'}"
        try:
            return self.admin.ping()
        except redis.ConnectionError:
            return False

    def cluster(self, *arguments):
        # In one word and a separate argument, so that redis-py leaves the reply as it is.
        return self.admin.execute_command("CLUSTER", *arguments)


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@contextmanager
def redis_cluster(folder):
    """Three primaries with a third of the slots each."""
    with ExitStack() as stack:
        buses, nodes = [], []
        for number in range(3):
            buses.append(free_port())
            node = RedisServer(folder / str(number), cluster_enabled="yes", cluster_port=buses[-1], appendonly="yes")
            nodes.append(stack.enter_context(node))
            node.cluster("ADDSLOTSRANGE", SLOTS * number // 3, SLOTS * (number + 1) // 3 - 1)
            node.cluster("SET-CONFIG-EPOCH", number + 1)
            for earlier, bus in zip(nodes[:-1], buses, strict=False):
                node.cluster("MEET", "127.0.0.1", earlier.port, bus)
        wait_until(lambda: all(b"cluster_state:ok" in node.cluster("INFO") for node in nodes))
        yield nodes
