"""Jobs in process groups of their own, forked from a server that has imported torch once."""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import signal
import threading

_context = multiprocessing.get_context("forkserver")
_PRELOADED = ["cloudckpt._api.checkpointer", "cloudckpt._training.data.batches", "torch._dynamo", "boto3"]
_PRELOADED += ["cloudckpt.stores._gcs.store", "tests.training.jobs", "tests.training.slow_bucket"]
_PATIENCE = 120
# Starting a process polls all the others, and an exit status that two threads read at once is lost.
_polling = threading.Lock()


class Launch:
    """Runs `job(tell, ...)`. What the job passes to `tell` arrives in `events`."""

    def __init__(self, job, *arguments, **options):
        _context.set_forkserver_preload(_PRELOADED)
        self.events = []
        self._reader, writer = _context.Pipe(duplex=False)
        with _polling:
            multiprocessing.util.get_temp_dir()  # jobs inherit it, so killed ones leave no folders behind
            self._process = _context.Process(
                target=_run, args=(writer, dict(os.environ), job, arguments, options)
            )
            self._process.start()
        self.pid = self._process.pid
        writer.close()
        self.wait_for("launched")

    def wait_for(self, event):
        while self._receive(_PATIENCE):
            if self.events[-1] == event:
                return
        raise AssertionError(f"The job never told of {event!r}, only of {self.events[-10:]}")

    def signal(self, number):
        """To the whole group, as torchrun and Slurm do."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def status(self):
        """Wait for the job to end."""
        status = self._exit_code(_PATIENCE)
        self.catch_up()
        assert status is not None, f"The job hangs after {self.events[-10:]}"
        return status

    def catch_up(self):
        """Take in all that the job has told so far."""
        while self._receive(0):
            pass

    def told(self, kind):
        """The values of the events that are (kind, value)."""
        return [event[1] for event in self.events if isinstance(event, tuple) and event[0] == kind]

    def _exit_code(self, timeout):
        multiprocessing.connection.wait([self._process.sentinel], timeout)
        with _polling:
            return self._process.exitcode

    def _receive(self, timeout):
        with contextlib.suppress(EOFError):
            if self._reader.poll(timeout):
                self.events.append(self._reader.recv())
                return True
        return False

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._exit_code(0) is None:
            self.signal(signal.SIGKILL)
        self._exit_code(None)
        self._reader.close()


def finish(job, *arguments, **options):
    """Run a job to its end, which must be a success."""
    with Launch(job, *arguments, **options) as launch:
        assert launch.status() == 0
    return launch


def _run(writer, environment, job, arguments, options):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    writer.send("launched")
    job(writer.send, *arguments, **options)
