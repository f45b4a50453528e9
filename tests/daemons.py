"""Runs other projects' servers on loopback for the length of a test."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from harness import ROOT, TIMEOUT_S, wait_until


def find_program(name):
    """Skips the test if there is no such program."""
    path = shutil.which(name, path=f"{ROOT / 'build'}:{os.environ['PATH']}:/usr/sbin")
    if path is None:
        pytest.skip(f"{name} is not installed")
    return path


@contextmanager
def reserved_port():
    """A port that the kernel hands to no one else, and that a server can bind again and again."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def daemon(command, log_path, port=None):
    """The block starts once `port` takes connections. If it fails, the log's end is printed."""

    def listens():
        assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
        with socket.socket() as probe:
            return port is None or probe.connect_ex(("127.0.0.1", port)) == 0

    with log_path.open("wb") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        wait_until(listens, f"{command[0]} to listen")
        yield
    except BaseException:
        print(log_path.read_text(errors="replace")[-4000:])
        raise
    finally:
        process.terminate()
        process.wait(TIMEOUT_S)
