"""Clients of the clouds' metadata services, and the grace period of each platform."""

import http.client
import logging
import os
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from cloudckpt._config.values import parse_choice, try_parse_number
from cloudckpt._device import torch_compat

_log = logging.getLogger("cloudckpt")
_DMI_DIRECTORY = Path("/sys/class/dmi/id")
_TIMEOUT_SECONDS = 2


def _request_metadata(endpoint: str, method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
    """Return the status and the body, or raise OSError. It uses no proxy and follows no redirect."""
    host = urlsplit(endpoint if "//" in endpoint else f"//{endpoint}").netloc
    try:
        with closing(http.client.HTTPConnection(host, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read(4096).decode(errors="replace").strip()
    except (http.client.HTTPException, ValueError) as error:
        raise OSError(f"{host} sent no valid answer ({type(error).__name__})") from None


class Ec2MetadataClient:
    """A client of EC2's metadata service, which announces spot interruptions and recommends rebalancing."""

    name = "EC2"
    grace_period_seconds = 120
    poll_seconds = 2

    def __init__(self) -> None:
        self._endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or "169.254.169.254"
        self._headers: dict[str, str] | None = None  # from the last successful request

    def is_preempted(self) -> bool:
        return self._has_metadata_item("spot/instance-action")

    def is_at_risk(self) -> bool:
        return self._has_metadata_item("events/recommendations/rebalance")

    def _has_metadata_item(self, item: str) -> bool:
        path = f"/latest/meta-data/{item}"
        headers, self._headers = self._headers, None
        status = None if headers is None else _request_metadata(self._endpoint, "GET", path, headers)[0]
        if status not in (200, 404):  # the first time, or the token has expired
            headers, problem = self._fetch_token_headers()
            status = _request_metadata(self._endpoint, "GET", path, headers)[0]
            if status not in (200, 404):
                raise OSError(f"status {status} for {item}. {problem}".strip())
            if problem:
                _log.info("Asking EC2 for preemption signals without a token. %s", problem)
        self._headers = headers
        return status == 200

    def _fetch_token_headers(self) -> tuple[dict[str, str], str]:
        """Return headers with a new token, or none and the reason where the AWS SDKs fall back to IMDSv1."""
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        try:
            status, token = _request_metadata(self._endpoint, "PUT", "/latest/api/token", lifetime)
        except TimeoutError:
            problem = (
                "The request for a token timed out. In a container, the instance needs a hop limit of 2: "
                "aws ec2 modify-instance-metadata-options --instance-id ID --http-put-response-hop-limit 2"
            )
        else:
            if status == 200:
                return {"X-aws-ec2-metadata-token": token}, ""
            problem = f"The request for a token got status {status}."
            if status not in (403, 404, 405):
                raise OSError(problem)
        if os.environ.get("AWS_EC2_METADATA_V1_DISABLED", "").lower() == "true":
            raise OSError(f"AWS_EC2_METADATA_V1_DISABLED forbids asking without a token. {problem}")
        return {}, problem


class GceMetadataClient:
    """A client of Compute Engine's metadata service, which says whether the machine is being preempted."""

    name = "GCE"
    grace_period_seconds = 30
    poll_seconds = 1

    def __init__(self) -> None:
        self._endpoint = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"

    def is_preempted(self) -> bool:
        path = "/computeMetadata/v1/instance/preempted"
        status, value = _request_metadata(self._endpoint, "GET", path, {"Metadata-Flavor": "Google"})
        if status != 200:
            raise OSError(f"status {status} for {path}")
        return value == "TRUE"

    def is_at_risk(self) -> bool:
        return False  # GCE does not say when a preemption is becoming likely


type MetadataClient = Ec2MetadataClient | GceMetadataClient


def detect_cloud() -> MetadataClient | None:
    """The cloud that CLOUDCKPT_PREEMPTION or the machine's firmware names, if any.

    It never probes a metadata address to find out, since outside that cloud anyone may answer there.
    """
    setting = os.environ.get("CLOUDCKPT_PREEMPTION") or "auto"
    mode = parse_choice("CLOUDCKPT_PREEMPTION", setting, ("auto", "signals", "ec2", "gce"))
    if mode == "auto":
        firmware = ""
        for field in ("sys_vendor", "product_name", "bios_version"):
            with suppress(OSError):  # not Linux, or no DMI
                firmware += (_DMI_DIRECTORY / field).read_text(errors="replace").lower() + " "
        if "amazon" in firmware and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true":
            mode = "ec2"
        elif "google compute engine" in firmware and os.environ.get("NO_GCE_CHECK", "").lower() != "true":
            mode = "gce"
    return Ec2MetadataClient() if mode == "ec2" else GceMetadataClient() if mode == "gce" else None


def get_shortest_grace_period(cloud: MetadataClient | None) -> tuple[float, str] | None:
    """Return the shortest default grace period in seconds, and the platform that sets it."""
    periods: list[tuple[float, str]] = [(cloud.grace_period_seconds, cloud.name)] if cloud else []
    if "TORCHELASTIC_RUN_ID" in os.environ:
        timeout = try_parse_number(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"))
        periods.append(
            (timeout if timeout and torch_compat.torchrun_has_shutdown_timeout() else 30, "torchrun")
        )
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        periods.append((15, "GKE") if isinstance(cloud, GceMetadataClient) else (30, "Kubernetes"))
    if "SLURM_JOB_ID" in os.environ:
        periods.append((30, "Slurm"))
    return min(periods, default=None)
