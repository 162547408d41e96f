"""A small, strict server of the GCS JSON API. The emulators on PyPI ignore preconditions."""

import base64
import itertools
import json
import re
import secrets
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import google_crc32c

from tests.support.loopback import Handler, LoopbackServer

QUANTUM = 256 * 1024
PAGE_SIZES = (3, 0, 50)  # a page may be short, even empty, before the end


class Refused(Exception):
    """(status, message)"""


@dataclass
class Session:
    bucket: str
    metadata: dict
    query: dict
    received: bytearray = field(default_factory=bytearray)
    result: dict | None = None


class GcsServer(LoopbackServer):
    def __init__(self, *buckets):
        self.buckets = {bucket: {} for bucket in buckets}  # name: (resource, bytes)
        self.settings = {}  # bucket: fields of its resource. Versioning, retention and holds take effect.
        self.noncurrent = {}  # (bucket, name, generation): resource
        self.sessions = {}
        self.generations = itertools.count(1)
        super().__init__(_Handler)


def _crc32c(data):
    return base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()


def _json(value, status=200):
    return status, json.dumps(value).encode(), {"Content-Type": "application/json"}


class _Handler(Handler):
    def answer(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        try:
            with self.server.lock:
                reply = self.route(url.path)
        except Refused as refusal:
            status, message = refusal.args
            reply = _json({"error": {"code": status, "message": message}}, status)
        self.send(*reply)

    def route(self, path):
        match = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?", path)
        if not match:
            raise Refused(404, "Not Found")
        api, self.bucket, name = match[1], match[2], unquote(match[4] or "")
        if self.bucket not in self.server.buckets:
            raise Refused(404, "The specified bucket does not exist.")
        self.objects = self.server.buckets[self.bucket]
        self.settings = self.server.settings.get(self.bucket, {})
        if "upload_id" in self.query:
            return self.continue_upload()
        if len(self.body) < self.length:
            raise Refused(400, "The request ended early.")
        match self.command, api, bool(match[3]), bool(name):
            case "POST", "/upload", True, False:
                return self.upload_whole() if self.query["uploadType"] == "multipart" else self.begin_upload()
            case "GET", None, False, False:
                return _json({"kind": "storage#bucket", "name": self.bucket, **self.settings})
            case "GET", None, True, False:
                return self.list_versions() if "versions" in self.query else self.list()
            case "GET", _, True, True:
                resource, data = self.find(name)
                return self.download(data) if self.query.get("alt") == "media" else _json(resource)
            case "DELETE", None, True, True:
                self.delete(name)
                return (204,)
        raise Refused(501, "This server does not have that call.")

    def delete(self, name):
        version = self.bucket, name, self.query.get("generation")
        resource = self.server.noncurrent.get(version) or self.find(name)[0]
        if self.settings.get("versioning", {}).get("enabled") and "generation" not in self.query:
            self.server.noncurrent[self.bucket, name, resource["generation"]] = resource
        elif self.settings.get("retentionPolicy") or self.settings.get("defaultEventBasedHold"):
            raise Refused(403, f"Object '{name}' is retained and cannot be deleted, overwritten or archived.")
        if not self.server.noncurrent.pop(version, None):
            del self.objects[name]

    def list_versions(self):
        """A listing of all versions, on one page."""
        old = [resource for (bucket, *_), resource in self.server.noncurrent.items() if bucket == self.bucket]
        versions = [*old, *(resource for resource, _ in self.objects.values())]
        return _json({"items": [each for each in versions if each["name"].startswith(self.query["prefix"])]})

    def find(self, name):
        if name not in self.objects:
            raise Refused(404, f"No such object: {self.bucket}/{name}")
        self.check_precondition(name, self.query)
        return self.objects[name]

    def check_precondition(self, name, query):
        generation = self.objects[name][0]["generation"] if name in self.objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            raise Refused(412, "At least one of the pre-conditions you specified did not hold.")

    def download(self, data):
        if "Range" not in self.headers:
            return 200, data
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        start, stop = int(first), min(int(last or len(data)) + 1, len(data))
        if start >= stop:
            raise Refused(416, "The requested range cannot be satisfied.")
        return 206, memoryview(data)[start:stop], {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}

    def list(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        number, _, after = self.query.get("pageToken", "0:").partition(":")
        names = [name for name in [*self.objects] if name.startswith(prefix)]
        folders = set()
        if delimiter:
            parts = [name.removeprefix(prefix).partition(delimiter) for name in names]
            folders = {prefix + first + delimiter for first, found, _ in parts if found}
            names = [prefix + first for first, found, _ in parts if not found]
        names = sorted(name for name in (*names, *folders) if name > after)
        shown = names[: min(PAGE_SIZES[int(number) % 3], int(self.query.get("maxResults", 1000)))]
        page = {"items": [self.objects[name][0] for name in shown if name not in folders]}
        if "prefixes" in self.query.get("fields", "prefixes"):
            page["prefixes"] = [name for name in shown if name in folders]
        page = {field: values for field, values in page.items() if values}
        if len(shown) < len(names):
            page["nextPageToken"] = f"{int(number) + 1}:{shown[-1] if shown else after}"
        return _json(page)

    def upload_whole(self):
        boundary = self.headers.get_boundary().encode()
        _, *parts, _ = (b"\r\n" + self.body).split(b"\r\n--" + boundary)
        if len(parts) != 2:
            raise Refused(400, "A multipart upload has two parts.")
        metadata, data = (part.partition(b"\r\n\r\n")[2] for part in parts)
        return _json(self.store(json.loads(metadata), self.query, data))

    def begin_upload(self):
        metadata = json.loads(self.body)
        self.check_precondition(metadata["name"], self.query)
        upload_id = secrets.token_hex(16)
        self.server.sessions[upload_id] = Session(self.bucket, metadata, self.query)
        path = f"/upload/storage/v1/b/{self.bucket}/o?name={quote(metadata['name'])}&upload_id={upload_id}"
        return 200, b"", {"Location": f"http://{self.headers['Host']}{path}"}

    def continue_upload(self):
        session = self.server.sessions.get(self.query["upload_id"])
        if session is None:
            raise Refused(404, "No such upload.")
        if session.result:
            return _json(session.result)
        if self.command == "DELETE":
            del self.server.sessions[self.query["upload_id"]]
            return (499,)
        stated = re.fullmatch(r"bytes (?:\*|(\d+)-(\d+))/(\d+|\*)", self.headers.get("Content-Range", ""))
        if not stated or "Content-Length" not in self.headers:
            raise Refused(400, "Content-Range and Content-Length are required.")
        first, last, total = stated.groups()
        received = session.received
        if self.length != (int(last) + 1 - int(first) if first else 0):
            raise Refused(400, "Content-Range does not match Content-Length.")
        if first and int(first) > len(received):
            raise Refused(400, f"The offset {first} exceeds the {len(received)} bytes uploaded.")
        received += memoryview(self.body)[len(received) - int(first or 0) :]
        if str(len(received)) != total:
            del received[len(received) // QUANTUM * QUANTUM :]  # only whole quanta are kept
            return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"} if received else {}
        hashes = dict(re.findall(r"(crc32c)=([^,\s]+)", self.headers.get("X-Goog-Hash", "")))
        session.result = self.store({**session.metadata, **hashes}, session.query, bytes(received))
        received.clear()
        return _json(session.result)

    def store(self, metadata, query, data):
        crc32c = _crc32c(data)
        if metadata.get("crc32c", crc32c) != crc32c:
            raise Refused(
                400, f"Provided CRC32C {metadata['crc32c']} doesn't match calculated CRC32C {crc32c}."
            )
        self.check_precondition(metadata["name"], query)
        resource = {
            "storageClass": "STANDARD",
            **metadata,
            **{name: query[name] for name in ["kmsKeyName"] if name in query},
            "bucket": self.bucket,
            "size": str(len(data)),
            "crc32c": crc32c,
            "generation": str(next(self.server.generations)),
        }
        self.objects[metadata["name"]] = resource, data
        return resource
