"""Error translation and `Body` iteration, shared by the built-in adapters."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from cloudckpt._errors import CheckpointError, StorageError
from cloudckpt.stores._protocol import Body

MIB = 1 << 20
STORE_FULL_ADVICE = "Free some space, or relaunch with a lower keep_last."


class _BodyReadError(BaseException):
    """Propagates an error of the `Body` through the `except Exception` clauses of the HTTP libraries."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def translate_errors(translate: Callable[[Exception], CheckpointError]) -> Iterator[None]:
    """Convert a library's error with `translate`. An error raised by a `Body` propagates unchanged."""
    try:
        yield
    except _BodyReadError as wrapper:
        raise wrapper.error from wrapper.error.__cause__
    except CheckpointError:
        raise
    except Exception as error:
        raise translate(error) from None  # a library's message may contain a secret


def iter_body_views(body: Body, start: int, stop: int) -> Generator[memoryview, None, None]:
    """Yield the non-empty views of a range. Use inside `translate_errors`, and close to free the buffer."""
    remaining = stop - start
    try:
        for view in body.views(start, stop):
            remaining -= view.nbytes
            if remaining < 0:
                break
            if view.nbytes:
                yield view.cast("B")
        if remaining:
            raise StorageError(f"Cannot upload: the source did not give the {stop - start} bytes it stated.")
    except Exception as error:
        raise _BodyReadError(error) from None
