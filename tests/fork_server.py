"""Runs `din-parallel` in forks of a process that has imported TensorFlow, which saves seconds.

A client hands over its arguments, variables, directory and streams, and ends with the fork's
status. So mpirun can start clients, and the forks are then real MPI and Horovod ranks.

It does not suit tests of launching, of signals, or of what must be patched before TensorFlow is
imported, such as replicate mode's writers.
"""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
import traceback
from multiprocessing.reduction import recvfds, sendfds


def serve(address):
    """Serve until standard input ends."""
    from din_parallel.commands.main import main
    from din_parallel.compat import tf1_names

    tf1_names.install()
    import horovod.tensorflow  # noqa: F401
    import tensorflow as tf

    _ = tf.keras.layers, tf.estimator.Estimator
    import din_parallel.checkpoints.model
    import din_parallel.launch.launcher  # noqa: F401

    gc.freeze()  # A collection would have each fork copy all of TensorFlow's objects.
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    print("ready", flush=True)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                _supervise(client, main)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _supervise(client, main):
    """Tell the client how the command has ended, or end the command if the client goes first."""

    def kill_on_hang_up():
        client.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(command, signal.SIGKILL)

    try:
        streams = recvfds(client, 3)
        request = json.loads(client.makefile().readline())
        command = os.fork()
        if command == 0:
            _run(main, streams, *request)
        threading.Thread(target=kill_on_hang_up).start()
        status = os.waitpid(command, 0)[1]
        client.send(bytes([128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else status >> 8]))
    finally:
        os._exit(0)


def _run(main, streams, words, variables, directory):
    status = 1
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.environ.update(variables)
        if "PRETEND_GPUS" in variables:
            import pretence  # noqa: F401
        os.chdir(directory)
        sys.modules["numpy"].random.seed()  # Or every fork would draw the same numbers.
        status = main(words)
    except SystemExit as request:
        status = request.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def ask(address, *words):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        sendfds(server, [0, 1, 2])
        server.sendall(json.dumps([words, dict(os.environ), os.getcwd()]).encode() + b"\n")
        return server.recv(1)[0]


if __name__ == "__main__":
    sys.exit({"serve": serve, "ask": ask}[sys.argv[1]](*sys.argv[2:]))
