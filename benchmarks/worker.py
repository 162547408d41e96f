"""Runs each measurement in a new process, forked from a server that has imported torch and the rows.

The forkserver of multiprocessing cannot do this, because a peer's server may run on another Python version.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import tools

_PRELOADED_MODULES = ("torch._dynamo", "benchmarks.rows")


class WorkerError(Exception):
    """The process of a measurement exited without a result."""


@contextmanager
def start_worker(python: str) -> Iterator[Callable[..., Any]]:
    """Yield `call_function(function, *arguments)`, which runs `function` in a new process of `python`."""
    connection, server_connection = multiprocessing.Pipe()
    with server_connection:
        descriptor = server_connection.fileno()
        server = subprocess.Popen(
            [python, "-m", __name__, str(descriptor)],
            cwd=tools.PROJECT_DIRECTORY,
            pass_fds=[descriptor],
            start_new_session=True,
        )

    def call_function(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            connection.send((function, arguments))
            exit_status, result = connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"its server on {python} exited with status {server.wait()}") from None
        if exit_status:
            hint = ", which usually means too little memory: try --scale" * (exit_status == -signal.SIGKILL)
            raise WorkerError(f"exit status {exit_status}{hint}")
        return result

    try:
        yield call_function
    finally:
        connection.close()
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # includes a measurement that was interrupted
        server.wait()


def _serve_calls(connection: Connection) -> None:
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()  # or a collection would copy every page that a child shares with this process
    context = multiprocessing.get_context("fork")
    with suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            receiver, sender = context.Pipe(duplex=False)
            with receiver, sender:
                process = context.Process(target=_send_result, args=(sender, function, arguments))
                process.start()
                process.join()
                connection.send((process.exitcode, receiver.recv() if receiver.poll() else None))


def _send_result(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    sender.send(function(*arguments))


if __name__ == "__main__":
    _serve_calls(Connection(int(sys.argv[1])))
