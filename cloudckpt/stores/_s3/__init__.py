"""The backend for Amazon S3 and compatible services. Only the submodules import the SDK."""

import re

from cloudckpt._config.values import format_value
from cloudckpt._errors import ConfigError
from cloudckpt.stores._backend import Backend, RawUri, join_bucket_uri, normalize_bucket_uri

_ACCESS_POINT_PATTERN = re.compile(
    r"(arn:aws[a-z-]*:s3:[a-z0-9-]+:[0-9]{12}:accesspoint)[/:]([A-Za-z0-9-]{1,63})(/.*)?"
)


def _normalize_uri(scheme: str, uri: RawUri) -> str:
    if "?" in uri.rest or not re.match(r"//?arn:", uri.rest):
        return normalize_bucket_uri(scheme, uri)
    if match := _ACCESS_POINT_PATTERN.fullmatch(uri.rest.lstrip("/")):
        # AWS accepts ":" for the "/" before an access point's name, so the ARN can serve as the bucket name.
        return join_bucket_uri(scheme, f"{match[1]}:{match[2]}", match[3] or "", uri)
    raise ConfigError(
        f"{format_value(uri.text)} names no S3 access point that cloudckpt supports. Write "
        "s3://bucket/prefix or s3://arn:aws:s3:REGION:ACCOUNT:accesspoint/NAME/prefix. Multi-Region, Object "
        "Lambda and Outposts access points are not supported."
    )


BACKEND = Backend(
    scheme="s3",
    aliases=("s3a", "s3n"),
    domains=("amazonaws.com",),
    missing_scheme_advice={"arn": "Write s3:// before the ARN of an access point."},
    normalize=_normalize_uri,
    extra="s3",
    store_class=f"{__name__}.store:S3Store",
    endpoint_function=f"{__name__}.client:get_configured_endpoint",
    inspector_class=f"{__name__}.inspector:S3BucketInspector",
)
