"""A real redis-server on a socket in a temporary folder."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from redis.asyncio import Redis


class RedisServer:
    def __init__(self):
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
        options = f"--port 0 --unixsocket {self.socket} --appendonly yes --appendfsync always"
        command = ["redis-server", *options.split()]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        assert any("ready to accept connections" in line.lower() for line in self.process.stdout)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def client(self, **options):
        return Redis(unix_socket_path=self.socket, **options)
