"""The store requests of a relaunch, a later save and `close`, in a run with thousands of checkpoints."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from benchmarks import states
from benchmarks.operations import Job, Metrics

_KEYS_PER_PAGE = 1000  # of a listing, on S3 and on GCS
_LATER_SAVES = 40
NOTE = (
    "Every checkpoint is kept: the first line has no retention rule, the second keeps all by `keep_every`, "
    "and the third has a backup, whose calls count too. Each figure includes the background work that "
    f"follows, and a later save is the mean of {_LATER_SAVES}. Pages are those of all listings, at 1,000 "
    "keys each, and calls are all other requests."
)


def relaunch(job: Job) -> Metrics:
    import cloudckpt

    settings: dict[str, Any] = {"tuning": cloudckpt.Tuning(backup_wait=3600)}
    if job.implementation == "keep_every":
        settings |= {"keep_last": 1, "keep_every": 1}
    elif job.implementation == "backup":
        settings |= {"backup": f"{job.address.uri}-backup"}
    state, checkpoint_count = job.build_state(1), max(20, round(10_000 * job.scale))

    def save(checkpointer: cloudckpt.Checkpointer, step: int) -> None:
        states.fill_state(state, 1 + step % 7)
        checkpointer.save(step, state)

    with cloudckpt.Checkpointer(job.address.uri, **settings) as checkpointer:
        for step in range(1, checkpoint_count + 1):
            save(checkpointer, step)

    metrics: Metrics = {"kept": checkpoint_count}
    checkpointer = cloudckpt.Checkpointer(job.address.uri, **settings)
    with _count_requests(metrics, "to the first save"):
        restored = job.build_state(states.BLANK_VERSION)
        checkpointer.restore(restored)
        save(checkpointer, checkpoint_count + 1)
        _wait_for_maintenance()
    states.verify_state(restored, 1 + checkpoint_count % 7)
    with _count_requests(metrics, "a later save", _LATER_SAVES):
        for step in range(checkpoint_count + 2, checkpoint_count + 2 + _LATER_SAVES):
            save(checkpointer, step)
            _wait_for_maintenance()
    with _count_requests(metrics, "close"):
        checkpointer.close()
    return metrics


def _wait_for_maintenance() -> None:
    """Join the pruning and replication threads. `wait` and `close` would request additional work."""
    while running := [t for t in threading.enumerate() if t.name in ("cloudckpt-prune", "cloudckpt-backup")]:
        running[0].join()


@contextmanager
def _count_requests(metrics: Metrics, title: str, repeat_count: int = 1) -> Iterator[None]:
    """Add the block's `LocalStore` calls to `metrics`, counted as the requests that a bucket would get."""
    from cloudckpt.stores._local import LocalStore

    calls: list[int] = []
    pages: list[int] = []

    def wrap_method(
        name: str, request_counts: list[int], count_requests: Callable[[Any, Any], int]
    ) -> Callable[..., Any]:
        method = getattr(LocalStore, name)

        def call(store: LocalStore, argument: Any, *arguments: Any, **options: Any) -> Any:
            result = None
            try:
                result = method(store, argument, *arguments, **options)
                return (result := list(result)) if name == "list" else result
            finally:
                request_counts.append(count_requests(argument, result))

        return call

    with mock.patch.multiple(
        LocalStore,
        **{name: wrap_method(name, calls, lambda *_: 1) for name in ("create", "upload", "read")},
        delete=wrap_method("delete", calls, lambda keys, _: len(keys)),
        abort_uploads=wrap_method("abort_uploads", pages, lambda *_: 1),
        list=wrap_method("list", pages, lambda _, entries: 1 + max(len(entries) - 1, 0) // _KEYS_PER_PAGE),
    ):
        yield
    metrics[f"calls, {title}"], metrics[f"pages, {title}"] = (
        sum(calls) / repeat_count,
        sum(pages) / repeat_count,
    )
