"""Finding the backup that a run's log names (rule 15), for a command that was given none."""

import logging
import os
from typing import Literal

from cloudckpt._config.uri import get_scheme
from cloudckpt._errors import ConfigError, StorageError
from cloudckpt._format.records import BackupLink
from cloudckpt._repository.log.catalog import Catalog, strip_uri_parameters

_log = logging.getLogger("cloudckpt")


def resolve_uri(uri: str) -> str:
    """Return a normalized `uri` without symlinks, or a plug-in's parameters."""
    return os.path.realpath(uri) if get_scheme(uri) == "file" else strip_uri_parameters(uri)


def get_role(uri: str, link: BackupLink) -> Literal["primary", "backup"] | None:
    """Return which location of `link` is at `uri`. None means that the run was copied, moved or remounted."""
    for normalize in (strip_uri_parameters, resolve_uri):  # resolving a path blocks if its mount hangs
        if normalize(uri) == normalize(link.primary):
            return "primary"
        if normalize(uri) == normalize(link.backup):
            return "backup"
    return None


def attach_stored_backup(catalog: Catalog) -> Catalog:
    """Return `catalog` with the backup that its last job used, unless it has a backup already.

    If that backup cannot be used but may hold work of this run, set `unavailable_backup` instead.
    """
    primary = catalog.primary
    record = None if catalog.backup else primary.read_head_unchecked().record
    if record is None or (link := record.link) is None or (role := get_role(primary.uri, link)) == "backup":
        return catalog
    other = None
    try:
        if role is None:
            raise ConfigError(f"It belongs to {link.primary}, from where this run was copied or moved.")
        attached = catalog.open_stored_backup(link)
        attached.named_locations = [primary]
        with attached.limit_backup_wait():
            other = attached.locations[1].read_head().record
        is_linked = other and other.run == record.run and other.link and other.link.backup == link.backup
        if is_linked and other != record:
            return attached
        raise ConfigError("It is empty or unmounted, or is no longer the backup of this run.")
    except (ConfigError, StorageError) as error:
        _log.warning("The backup %s is not used. To use it, name it. %s", link.backup, error)
        catalog.unavailable_backup = None if other and other.run != record.run else link.backup
        return catalog


def require_backup(catalog: Catalog, consequence: str) -> None:
    """Raise if `attach_stored_backup` could not use the backup. `consequence` says why that is unsafe."""
    if uri := catalog.unavailable_backup:
        raise ConfigError(
            f"The backup {uri} of {catalog.primary.uri} cannot be used, and without it {consequence}. Pass "
            "--backup URI with its storage options, or --config FILE. To ignore it, pass --no-backup."
        )
