"""A real redis-server on a socket in a temporary folder."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import redis
from redis.asyncio import Redis


class RedisServer:
    def __init__(self, options="--port 0"):
        self.options = options
        if shutil.which("redis-server") is None:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up("redis-server is not on PATH (Debian's package is redis-server)")
        self.folder = Path(tempfile.mkdtemp(prefix="redis"))  # short, as a socket's path must be
        self.socket = str(self.folder / "s")
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"{self.options} --unixsocket {self.socket} --appendonly yes --appendfsync always"
        command = ["redis-server", *options.split()]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        assert any("ready to accept connections" in line.lower() for line in self.process.stdout)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def client(self, **options):
        return Redis(unix_socket_path=self.socket, **options)


@contextmanager
def redis_cluster():
    """Three nodes on loopback. Gives the port of one."""
    with ExitStack() as stack:
        with ExitStack() as sockets:
            free = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(6)]
            ports = [each.getsockname()[1] for each in free]
        nodes = []
        for number, (port, bus) in enumerate(zip(ports[:3], ports[3:], strict=True)):
            options = f"--bind 127.0.0.1 --port {port} --cluster-enabled yes --cluster-port {bus}"
            stack.enter_context(RedisServer(options))
            nodes.append(node := stack.enter_context(redis.Redis("127.0.0.1", port)))
            node.execute_command(
                "CLUSTER ADDSLOTSRANGE", number * 5462, min(number * 5462 + 5461, 16383)
            )
            node.execute_command("CLUSTER MEET", "127.0.0.1", ports[0], ports[3])
        while any(node.execute_command("CLUSTER INFO")["cluster_state"] != "ok" for node in nodes):
            time.sleep(0.05)  # Redis has no way to say when its nodes agree.
        yield ports[0]
