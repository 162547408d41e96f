"""The registry of storage backends, which normalizes URIs and opens their stores.

A mistyped URI is corrected or rejected, and never becomes a local directory.
"""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from cloudckpt._config.check import get_check_plan
from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import Uri, get_scheme
from cloudckpt._config.values import format_suggestion, format_value
from cloudckpt._errors import ConfigError
from cloudckpt.stores import _gcs, _s3
from cloudckpt.stores._backend import Backend, RawUri
from cloudckpt.stores._protocol import StoreFactory
from cloudckpt.stores._retry import RetryingStore
from cloudckpt.stores._sandbox import open_sandboxed_store

_CLOUD_BACKENDS = (_s3.BACKEND, _gcs.BACKEND)  # add a new backend here

BUCKET_URI_FORMS = " or ".join(f"{backend.scheme}://bucket/prefix" for backend in _CLOUD_BACKENDS)
_MAX_URI_LENGTH = 4096
_SPELLINGS = "|".join(name for backend in _CLOUD_BACKENDS for name in (backend.scheme, *backend.aliases))
_DOMAINS = "|".join(re.escape(domain) for backend in _CLOUD_BACKENDS for domain in backend.domains)
# Text that was not meant as a path: "s3//b", "s3;//b", "s3/b", "s3 ://b", "/home/me/s3:/b" (a URI that was
# made absolute), a value in quotes, an unexpanded variable, or a service's host name.
_MISTYPED_URI_PATTERN = re.compile(
    rf"^({_SPELLINGS})\W*[/\\]|(^|/)({_SPELLINGS}):|:[/\\]|^[\"'“”‘’<]|\$[{{(A-Za-z_]|[\x00-\x1f]"  # noqa: RUF001
    r"|[\ud800-\udc7f\udd00-\udfff]"  # lone surrogates, except those that encode a file name's bytes
    rf"|^[\w.-]+\.({_DOMAINS})(/|$)",
    re.IGNORECASE,
)


def _normalize_local_path(text: str) -> str:
    if _MISTYPED_URI_PATTERN.search(text) or (path := os.path.expanduser(text)).startswith("~"):
        raise ConfigError(
            f"{format_value(text)} looks like a mistyped URI or an unexpanded variable. Write "
            f"{BUCKET_URI_FORMS}; a directory named like a scheme starts with './'."
        )
    return os.path.abspath(path)


def _normalize_file_uri(scheme: str, uri: RawUri) -> str:
    path = re.sub(r"^//(localhost)?(?=/|~)", "", uri.rest)
    if not re.match(r"/(?!/)|~", path):
        raise ConfigError(
            f"{format_value(uri.text)} names a host or a relative path. Write {scheme}:///absolute/path."
        )
    return _normalize_local_path(unquote(path))


_BACKENDS = (
    Backend(scheme="file", normalize=_normalize_file_uri, store_class="cloudckpt.stores._local:LocalStore"),
    *_CLOUD_BACKENDS,
)
_BACKENDS_BY_SPELLING = {name: each for each in _BACKENDS for name in (each.scheme, *each.aliases)}


def find_store_plugins() -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import, and only plug-ins need it

    return {point.name: point for point in entry_points(group="cloudckpt.stores")}


def get_backend(uri: str) -> Backend | None:
    """Return the backend of a normalized URI, or None if a plug-in serves it."""
    return _BACKENDS_BY_SPELLING.get(get_scheme(uri))


def get_configured_host(uri: str) -> str | None:
    """Return the host and port that the environment substitutes for the service of `uri`, if any."""
    if not (backend := get_backend(uri)) or not backend.endpoint_function:
        return None
    endpoint = backend.import_class(backend.endpoint_function, uri)()
    return re.split("[/?#]", re.sub(r"^\w+://", "", endpoint).rpartition("@")[2])[0] if endpoint else None


def normalize_uri(uri: Uri) -> str:
    """Return an absolute path, or `scheme://bucket/prefix` without a trailing slash."""
    if not isinstance(uri, str | os.PathLike):
        raise ConfigError(f"A URI cannot be {format_value(uri)}. Give a directory, {BUCKET_URI_FORMS}.")
    if len(os.fspath(uri)) > _MAX_URI_LENGTH:
        raise ConfigError(f"The URI is longer than {_MAX_URI_LENGTH} characters. Give a shorter one.")
    text = re.sub(r"^[\s\ufeff\u200b]+|[\s\ufeff\u200b]+$", "", os.fspath(uri))
    if not text:
        raise ConfigError(f"The URI is empty. Give a directory, {BUCKET_URI_FORMS}.")
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]*):(.*)", text, re.DOTALL)
    if match is None:
        return _normalize_local_path(text)
    spelling, rest = match[1].lower(), match[2]
    # This precedes every message that quotes the URI. The colons of an ARN do not delimit a password.
    if "@" in rest.lstrip("/").partition("/")[0] or re.match(r"/*(?!arn:aws)[^/:]+:[^@]*@", rest):
        raise ConfigError(f"The {spelling} URI holds credentials. Pass them in the environment instead.")
    if backend := _BACKENDS_BY_SPELLING.get(spelling):
        return backend.normalize(backend.scheme, RawUri(text, spelling, rest))
    for backend in _CLOUD_BACKENDS:
        if advice := backend.missing_scheme_advice.get(spelling):
            raise ConfigError(f"{format_value(text)} has no scheme. {advice}")
    plugins = find_store_plugins()
    if spelling not in plugins:
        schemes = {backend.scheme for backend in _BACKENDS} | plugins.keys()
        raise ConfigError(
            f"Unknown URI scheme {format_value(spelling)}. {format_suggestion(spelling, schemes)} "
            "A server's address goes in storage_options; a directory with ':' in its name starts with './'."
        )
    return f"{spelling}://{rest.strip('/')}"


def open_store(uri: Uri, options: Mapping[str, Any] | None, tuning: Tuning) -> RetryingStore:
    """Create the store of `uri`, which imports its SDK but sends no request."""
    uri = normalize_uri(uri)
    if options and not isinstance(options, Mapping):
        raise ConfigError(f"The storage options of {uri} are a {type(options).__name__}. Give a dict.")
    if backend := get_backend(uri):
        factory: StoreFactory = backend.import_class(backend.store_class, uri)
    else:
        factory = find_store_plugins()[get_scheme(uri)].load()
    connections = 2 * tuning.concurrency  # pruning and replication use the store during a save
    adapter = factory(uri, options or {}, timeout=tuning.request_timeout, connections=connections)
    if plan := get_check_plan():
        adapter = open_sandboxed_store(plan, uri, options or {}, adapter)
    return RetryingStore(adapter, uri, tuning.retry_for)
