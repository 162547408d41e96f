"""The descriptor of a storage backend, and the URI syntax that bucket backends share."""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cloudckpt._config.values import format_value
from cloudckpt._errors import ConfigError

DATA_PREFIX = "data/"  # of the keys of data objects


class RawUri(NamedTuple):
    """A URI as the user wrote it, split at its first colon."""

    text: str
    spelling: str  # the scheme or its alias, in lower case
    rest: str


@dataclass(frozen=True, kw_only=True)
class Backend:
    """Describes one built-in backend. Classes are named as "module:Class", to defer the SDK's import."""

    scheme: str  # of its normalized URIs
    aliases: tuple[str, ...] = ()  # other spellings of `scheme`
    domains: tuple[str, ...] = ()  # a path that starts with a host in one of them is a mistyped URI
    # Advice for text that lacks `scheme`, by the prefix that looks like a scheme in such text.
    missing_scheme_advice: Mapping[str, str] = field(default_factory=dict)
    normalize: Callable[[str, RawUri], str]  # takes `scheme`; returns the canonical URI or raises ConfigError
    extra: str | None = None  # the package extra that installs the SDK
    store_class: str  # the `StoreFactory`
    endpoint_function: str | None = None  # returns the endpoint URL that the environment configures, if any
    inspector_class: str | None = None  # the `BucketInspector` for `cloudckpt doctor`

    def import_class(self, name: str, uri: str) -> Any:
        """Import a class or function named above. Raises `ConfigError` if the SDK is missing."""
        try:
            return pkgutil.resolve_name(name)
        except ImportError as error:
            if self.extra is None:
                raise
            raise ConfigError(
                f"Cannot open {uri}: {error}. Install the extra from your copy of cloudckpt's source: "
                f"pip install '/path/to/cloudckpt[{self.extra}]'"
            ) from None


def normalize_bucket_uri(scheme: str, uri: RawUri) -> str:
    """Return `scheme://bucket/prefix`."""
    if "?" in uri.rest:
        raise ConfigError(f"The {uri.spelling} URI has a query. Put such settings in storage_options.")
    bucket, _, prefix = uri.rest.lstrip("/").partition("/")
    if not re.match(r"//?(?!/)", uri.rest) or not re.fullmatch(r"[\w.-]+", bucket):
        raise ConfigError(f"{format_value(uri.text)} names no valid bucket. Write {scheme}://bucket/prefix.")
    return join_bucket_uri(scheme, bucket, prefix, uri)


def join_bucket_uri(scheme: str, bucket: str, prefix: str, uri: RawUri) -> str:
    """Validate `prefix` and drop its empty components. `uri` is for the error message."""
    components = [bucket, *filter(None, prefix.split("/"))]
    if {".", ".."} & set(components) or re.search(r"\$[{(A-Za-z_]|[\x00-\x1f\ud800-\udfff\\]", prefix):
        raise ConfigError(
            f"{format_value(uri.text)} holds '.', '..', a backslash, a variable or a character that is not "
            "text. Spell the prefix out."
        )
    return f"{scheme}://{'/'.join(components)}"
