"""The stores of a job under `cloudckpt check`, none of which can write to a real location.

The locations of a Checkpointer are redirected to temporary directories. Every other location is read-only.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, cast

from cloudckpt._config.check import CheckPlan, hash_text
from cloudckpt._errors import ConfigError
from cloudckpt.stores._local import LocalStore
from cloudckpt.stores._protocol import Store

_READ_ATTRIBUTES = frozenset({"object_size", "read", "list", "walk", "folders"})


def add_redirects(plan: CheckPlan, uris: list[str]) -> None:
    """Redirect the normalized `uris` in every process of this launch and of later ones."""
    for uri in uris:
        _get_marker(plan, uri).mkdir(parents=True, exist_ok=True)


def get_redirected_directory(plan: CheckPlan, uri: str) -> Path:
    return plan.runs_directory / hash_text(uri)


def open_sandboxed_store(plan: CheckPlan, uri: str, options: Mapping[str, Any], real_store: Store) -> Store:
    """Return the store to use in place of `real_store`, which has sent no request yet."""
    if uri in plan.source_uris or not _get_marker(plan, uri).exists():
        return cast(Store, _ReadOnlyStore(real_store, uri))
    # A primary and its backup may have one URI on two servers.
    directory = get_redirected_directory(plan, uri) / hash_text(str(options.get("endpoint_url")))
    return LocalStore(str(directory), {}, timeout=0, connections=1)


def _get_marker(plan: CheckPlan, uri: str) -> Path:
    return Path(plan.directory, "redirects", hash_text(uri))


class _ReadOnlyStore:
    """Forwards the attributes that are known to only read, so that a new method is refused by default."""

    def __init__(self, store: Store, uri: str) -> None:
        self._store, self._uri = store, uri

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._store, name) if name in _READ_ATTRIBUTES else self._refuse_write

    def _refuse_write(self, *_: object, **__: object) -> NoReturn:
        raise ConfigError(
            f"`cloudckpt check` refused a write to {self._uri}. It redirects only the locations of a "
            "Checkpointer that the job has created. Create that first, or skip this call during a check."
        )
