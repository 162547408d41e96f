"""The backend for Google Cloud Storage. Only the submodules import the SDK."""

from cloudckpt.stores._backend import Backend, normalize_bucket_uri

BACKEND = Backend(
    scheme="gs",
    aliases=("gcs",),
    domains=("googleapis.com", "google.com"),
    normalize=normalize_bucket_uri,
    extra="gcs",
    store_class=f"{__name__}.store:GcsStore",
    endpoint_function=f"{__name__}.client:get_configured_endpoint",
    inspector_class=f"{__name__}.inspector:GcsBucketInspector",
)
