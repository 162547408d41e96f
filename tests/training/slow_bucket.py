"""A GCS bucket that is slow for jobs, and quick for the test that looks into it."""

import contextlib
import threading
import time

from tests.support.gcs_server import GcsServer

_READ_SECONDS, _WRITE_SECONDS = 0.005, 0.12


class SlowBucket(contextlib.ExitStack):
    """A request that is held up still takes effect, even if its sender has been killed meanwhile."""

    uri = "gs://bucket/run"

    def __init__(self):
        super().__init__()
        self.copying = copying = threading.Event()  # from a copy's first upload until its log record
        slow, quick = self.enter_context(GcsServer("bucket")), self.enter_context(GcsServer())
        quick.buckets, quick.lock = slow.buckets, slow.lock
        self.slow_options, self.quick_options = {"endpoint_url": slow.url}, {"endpoint_url": quick.url}

        class Delayed(slow.RequestHandlerClass):
            def answer(self):
                writes = self.command == "POST"
                commits = writes and b'"run/log/' in self.body
                if writes and not commits:
                    copying.set()
                time.sleep(_WRITE_SECONDS if writes else _READ_SECONDS)
                if commits:
                    copying.clear()
                super().answer()

        slow.RequestHandlerClass = Delayed
