"""The URI type. `stores/_registry.py` normalizes a URI, and knows what each scheme means."""

import os

type Uri = str | os.PathLike[str]


def get_scheme(uri: str) -> str:
    """Return the scheme of a normalized URI. That of a local path is "file"."""
    return "file" if uri.startswith("/") else uri.partition("://")[0]
