"""Runs scripts in forks of a process that has imported torch once, so that a launch takes no seconds.

`job_server.py SOCKET` starts the server. `job_server.py SOCKET SCRIPT ARGUMENT...` stands for
`python SCRIPT ARGUMENT...`: the script gets its environment and output, and dies with it. Before it forks,
the server imports the module that the script's PRELOAD_MODULE names.
"""

import json
import os
import socket
import sys


def run_client(address, arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"\n"], [1])
        connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        sys.exit((connection.recv(1) or b"\1")[0])


def run_server(address):
    import gc
    import importlib
    import signal

    import torch._dynamo  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while True:
            with listener.accept()[0] as connection:
                (output,) = socket.recv_fds(connection, 1, 1)[1]
                arguments, environment, directory = json.loads(connection.makefile().readline())
                importlib.import_module(environment.get("PRELOAD_MODULE", "cloudckpt.compat"))
                gc.freeze()  # a collection in a fork would copy every page
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    connection.sendall(
                        bytes([run_script(connection, output, arguments, environment, directory)])
                    )
                    os._exit(0)
                os.close(output)


def run_script(connection, output, arguments, environment, directory):
    import runpy
    import tempfile
    import threading
    import traceback
    from contextlib import suppress

    import numpy as np
    import psutil
    import torch

    sys.argv = arguments
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    tempfile.tempdir = None

    def exit_with_client():
        connection.recv(1)
        with suppress(psutil.Error):
            for child in psutil.Process().children():
                child.kill()
        os._exit(1)

    threading.Thread(target=exit_with_client, daemon=True).start()
    np.random.seed()
    torch.seed()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    run_client(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else run_server(sys.argv[1])
