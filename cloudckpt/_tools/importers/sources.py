"""Read-only import sources: a file, a directory, a bucket or a web server."""

import errno
import logging
import os
import posixpath
import re
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import Request, urlopen

import tenacity

from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import Uri, get_scheme
from cloudckpt._config.values import validate_keys
from cloudckpt._errors import ConfigError, NotFoundError, StorageError
from cloudckpt._repository.transfer.progress import show_progress
from cloudckpt._tools.importers.formats import HEADER_SIZE
from cloudckpt.stores._http import TRANSIENT_STATUSES
from cloudckpt.stores._registry import normalize_uri, open_store
from cloudckpt.stores._retry import RetryingStore

_log = logging.getLogger("cloudckpt")
# Each file is read twice, to order it and to import it. Downloads up to this total are kept in between.
_MAX_CACHE_BYTES = 4 << 30
_BLOCK_BYTES = 1 << 20
_INVALID_NAMES = ("", ".", "..")

type _DirectoryEntry = Path | os.DirEntry[str]
_MAX_HTTP_ATTEMPTS = 5


class Source:
    """Provides local copies of the files in one local or remote directory.

    `file_names` lists the files that the user requested. `get_local_path` also accepts other names, which
    latest.t7 or a shard index may reference.
    """

    display_uri: str  # safe to print
    file_names: list[str]
    directory_names: list[str]
    is_directory: bool
    broken_links: Sequence[str] = ()  # only a disk has links

    @property
    def name(self) -> str:
        return posixpath.basename(self.display_uri)

    def get_local_path(self, name: str) -> Path:
        """Return a local copy, valid until the next call. Raises `NotFoundError` or `StorageError`."""
        raise NotImplementedError

    def read_header(self, name: str) -> bytes:
        with self.get_local_path(name).open("rb") as file:
            return file.read(HEADER_SIZE)

    def link_file(self, name: str, target: Path) -> None:
        """Link the file as `target`, which is inside a `create_temporary_directory` and stays valid."""
        target.hardlink_to(self.get_local_path(name))

    def open_subdirectory(self, name: str) -> "Source":
        """Open one of `directory_names`."""
        raise NotImplementedError

    def open_sibling(self, name: str) -> "Source":
        """Open a directory with the same parent as this one. Raises `NotFoundError`."""
        raise NotImplementedError


class _DownloadCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._cached_paths: dict[str, Path] = {}

    def get_or_download(self, uri: str, download: Callable[[Path], None]) -> Path:
        if uri not in self._cached_paths:
            try:
                if sum(path.stat().st_size for path in self._cached_paths.values()) > _MAX_CACHE_BYTES:
                    while self._cached_paths:
                        self._cached_paths.popitem()[1].unlink()
                target = self._directory / str(len(self._cached_paths))
                download(target)
            except OSError as error:
                raise StorageError(
                    f"Cannot keep a copy of {uri!r} in {self._directory}: {error.strerror}. "
                    "Point TMPDIR at a disk with room for it."
                ) from error
            self._cached_paths[uri] = target
        return self._cached_paths[uri]


class _LocalSource(Source):
    def __init__(self, path: Path) -> None:
        self.display_uri = str(path)
        try:
            self.is_directory = path.is_dir()
            self._directory = path if self.is_directory else path.parent
            entries: Sequence[_DirectoryEntry]
            entries = [*os.scandir(path)] if self.is_directory else [self.get_local_path(path.name)]
            self.broken_links = [entry.name for entry in entries if _is_broken_link(entry)]
            broken = set(self.broken_links)
            entries = [entry for entry in entries if entry.name not in broken]
            self.file_names = [entry.name for entry in entries if entry.is_file()]
            self.directory_names = [entry.name for entry in entries if entry.is_dir()]
        except OSError as error:
            raise StorageError(
                f"Cannot read {path}: {error.strerror}. Check it and its permissions."
            ) from None

    def get_local_path(self, name: str) -> Path:
        if not os.path.isfile(self._directory / name):
            raise NotFoundError(f"There is no file or directory {self._directory / name}. Check the path.")
        return self._directory / name

    def link_file(self, name: str, target: Path) -> None:
        target.symlink_to(self.get_local_path(name).absolute())

    def open_subdirectory(self, name: str) -> Source:
        return _LocalSource(self._directory / name)

    def open_sibling(self, name: str) -> Source:
        return _LocalSource(self._directory.parent / name)


def _is_broken_link(entry: _DirectoryEntry) -> bool:
    try:
        if entry.is_symlink():
            entry.stat()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return True
        raise
    return False


class _BucketSource(Source):
    """The objects under `prefix` in a store. `sizes` lists them at any depth, by key relative to `prefix`."""

    def __init__(self, bucket: "_Bucket", store: RetryingStore, prefix: str, sizes: dict[str, int]) -> None:
        self._bucket, self._store, self._prefix, self._sizes = bucket, store, prefix, sizes
        self.display_uri, self.is_directory = f"{store.uri}/{prefix}".rstrip("/"), True
        self._subdirectory_sizes: dict[str, dict[str, int]] = {}
        for key, size in sizes.items():
            parent, slash, rest = key.partition("/")
            if slash:
                self._subdirectory_sizes.setdefault(parent, {})[rest] = size
        # A key may contain "..", which must not escape a local directory.
        self.file_names = [key for key in sizes if "/" not in key and key not in _INVALID_NAMES]
        self.directory_names = [name for name in self._subdirectory_sizes if name not in _INVALID_NAMES]

    def get_local_path(self, name: str) -> Path:
        uri = f"{self._store.uri}/{self._prefix}{name}"
        return self._bucket.downloads.get_or_download(uri, partial(self._download_object, name))

    def read_header(self, name: str) -> bytes:
        with self._store.read(self._prefix + name, 0, HEADER_SIZE) as file:
            return file.read()

    def open_subdirectory(self, name: str) -> Source:
        prefix = f"{self._prefix}{name}/"
        return _BucketSource(self._bucket, self._store, prefix, self._subdirectory_sizes[name])

    def open_sibling(self, name: str) -> Source:
        parent = self.display_uri.rpartition("/")[0]
        if not parent.endswith("/"):
            store = self._bucket.open_store(f"{parent}/{name}")
            if (found := _BucketSource(self._bucket, store, "", dict(store.walk()))).file_names:
                return found
        raise NotFoundError(f"There is no directory {name} beside {self.display_uri}. Check the URI.")

    def _download_object(self, name: str, target: Path) -> None:
        with (
            self._store.read(self._prefix + name) as remote,
            target.open("wb") as local,
            show_progress(f"Downloading {self._prefix + name!r}", self._sizes.get(name)) as advance,
        ):
            while block := remote.read(_BLOCK_BYTES):
                advance(local.write(block))


@dataclass(frozen=True)
class _Bucket:
    """The state shared by all directories of one bucket source."""

    open_store: Callable[[str], RetryingStore]
    downloads: _DownloadCache

    def open_source(self, uri: str) -> Source:
        """Open the objects under `uri` as a directory or, if there are none, the object `uri` itself."""
        store, (parent, _, name) = self.open_store(uri), uri.rpartition("/")
        if (sizes := dict(store.walk())) or parent.endswith("/"):
            if not hasattr(store.adapter, "walk"):
                _log.warning("The store of %s has no walk(), so its subdirectories are not searched.", uri)
            return _BucketSource(self, store, "", sizes)
        store = self.open_store(parent)
        source = _BucketSource(self, store, "", dict(store.list("")))
        source.display_uri, source.is_directory = uri, False
        source.file_names = [name] if name in source.file_names else []
        return source


class _HttpSource(Source):
    def __init__(self, downloads: _DownloadCache, url: str, timeout: float) -> None:
        try:
            components = urlsplit(url)
            valid = components.hostname and components.port != 0 and "@" not in components.netloc
        except ValueError:
            valid = False
        if not valid:
            raise ConfigError(
                "The URL names no host and port, or holds credentials. Write https://host/file."
            )
        self._url = quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        self._downloads, self._timeout = downloads, timeout
        self.display_uri = _strip_query(self._url)
        self.file_names = [unquote(posixpath.basename(components.path)) or "download"]
        self.directory_names, self.is_directory = [], False

    def get_local_path(self, name: str) -> Path:
        url = self._url if name in self.file_names else urljoin(self._url, quote(name))
        return self._downloads.get_or_download(name, _HttpDownload(url, self._timeout).write_file)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with TemporaryDirectory(prefix="cloudckpt-import-") as directory:
        yield Path(directory)


@contextmanager
def open_source(source: Uri, options: Mapping[str, Any] | None, tuning: Tuning) -> Iterator[Source]:
    is_url = isinstance(source, str) and re.match(r"\s*https?://", source, re.IGNORECASE)
    uri = os.fspath(source).strip() if is_url else normalize_uri(source)
    is_local = not is_url and get_scheme(uri) == "file"
    if is_url or is_local:
        validate_keys("storage option for a directory or URL:", options or {}, ())
    if is_local:
        yield _LocalSource(Path(uri))
        return
    with create_temporary_directory() as directory:
        downloads = _DownloadCache(directory)
        if is_url:
            yield _HttpSource(downloads, uri, tuning.request_timeout)
        else:
            yield _Bucket(partial(open_store, options=options, tuning=tuning), downloads).open_source(uri)


def _strip_query(url: str) -> str:
    """Return the URL for a message. The query of a signed URL is a secret."""
    return re.split("[?#]", url)[0]


class _HttpDownload:
    """One download of a URL, with the state that a retry needs to resume at the current offset."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._display_url, self._timeout = url, _strip_query(url), timeout
        self._etag = ""
        self._size: int | None = None

    def write_file(self, target: Path) -> None:
        with target.open("wb") as file:
            tenacity.Retrying(
                retry=tenacity.retry_if_exception(lambda e: isinstance(e, StorageError) and e.transient),
                wait=tenacity.wait_exponential(multiplier=0.25),
                stop=tenacity.stop_after_attempt(_MAX_HTTP_ATTEMPTS),
                before_sleep=tenacity.before_sleep_log(_log, logging.DEBUG),
                reraise=True,
            )(self._fetch_remaining, file)

    def _fetch_remaining(self, file: IO[bytes]) -> None:
        """Fetch the remainder if the server confirms that the file is unchanged, and otherwise restart."""
        offset = file.tell()
        resumable = offset and self._size and self._etag.startswith('"')
        headers = {"Range": f"bytes={offset}-", "If-Range": self._etag} if resumable else {}
        with self._translate_errors():
            response = urlopen(Request(self._url, headers=headers), timeout=self._timeout)
        with response:
            if response.status != 206:
                file.truncate(file.seek(0))
                self._etag, self._size = response.headers.get("ETag", ""), response.length
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                self._etag = ""
                raise self._make_error("the server sent the wrong range", transient=True)
            with show_progress(f"Downloading {self._display_url}", self._size) as advance:
                advance(file.tell())
                while True:
                    with self._translate_errors():  # excludes the write: a full disk is not a download error
                        block = response.read(_BLOCK_BYTES)
                    if not block:
                        break
                    advance(file.write(block))
        if self._size not in (None, file.tell()):
            raise self._make_error(f"it ended after {file.tell():,} of {self._size:,} bytes", transient=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except HTTPError as error:
            error.close()
            if error.code in (404, 410):
                raise NotFoundError(
                    f"{self._display_url} does not exist (HTTP {error.code}). Check the URL."
                ) from None
            raise self._make_error(f"HTTP {error.code}", transient=error.code in TRANSIENT_STATUSES) from None
        except OSError as error:
            reason = getattr(error, "reason", error)
            transient = not isinstance(reason, ssl.SSLCertVerificationError)
            raise self._make_error(str(reason), transient=transient) from None
        except (HTTPException, ValueError) as error:  # their text may quote the URL
            raise self._make_error(type(error).__name__, transient=isinstance(error, HTTPException)) from None

    def _make_error(self, cause: str, *, transient: bool) -> StorageError:
        advice = "Try again later" if transient else "Check the URL and your access"
        return StorageError(
            f"Cannot download {self._display_url}: {cause}. {advice}, or import a copy from disk.",
            transient=transient,
        )
