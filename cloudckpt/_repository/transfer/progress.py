"""A progress bar for transfers that someone is waiting for."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

type ProgressCallback = Callable[[int], None]

_DISPLAY_DELAY_SECONDS = 1.0
_progress_bar_lock = threading.Lock()  # one bar at a time: the outermost


def ignore_progress(count: int) -> None:
    """A `ProgressCallback` that does nothing."""


@contextmanager
def show_progress(label: str, total: int | None) -> Iterator[ProgressCallback]:
    """Yield a thread-safe callback that takes each count of transferred bytes."""
    in_foreground = threading.current_thread() is threading.main_thread()
    is_interactive = in_foreground and sys.stderr is not None and sys.stderr.isatty()
    if not (is_interactive and _progress_bar_lock.acquire(blocking=False)):
        yield ignore_progress
        return
    with ExitStack() as stack:
        stack.callback(_progress_bar_lock.release)
        from rich import console
        from rich import progress as bars

        bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.DownloadColumn(),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        task = bar.add_task(label, total=total)
        show_at = time.monotonic() + _DISPLAY_DELAY_SECONDS
        stack.callback(lambda: bar.stop() if bar.live.is_started else None)

        def on_progress(count: int) -> None:
            bar.advance(task, count)
            if time.monotonic() > show_at:
                bar.start()

        yield on_progress
