"""The credential services of AWS and Google on loopback. Put a `FaultProxy` in front to break them."""

import datetime
import ipaddress
import json
import socket
import ssl
from urllib.parse import parse_qs

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.fault_proxy import FaultProxy
from tests.support.locations import Location
from tests.support.loopback import Handler, LoopbackServer

SECRET = "hunter2"  # part of every token and key that the server or a test hands out


def in_seconds(seconds):
    moment = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


class CredentialServer(LoopbackServer):
    """Grants every request, with credentials that last for `lifetime` seconds."""

    lifetime = 3600

    def __init__(self):
        super().__init__(_Handler)

    def location(self):
        """What a `FaultProxy` takes."""
        return Location(self.url, {"endpoint_url": self.url})


class _Handler(Handler):
    def answer(self):
        body = self.grant(self.path.partition("?")[0], self.server.lifetime)
        if body is None:
            return self.send(404)
        text = isinstance(body, str)
        headers = {"Content-Type": "text/plain" if text else "application/json", "Metadata-Flavor": "Google"}
        return self.send(200, (body if text else json.dumps(body)).encode(), headers)

    def grant(self, path, lifetime):
        expiry = in_seconds(lifetime)
        aws = {"AccessKeyId": "ASIATEST", "SecretAccessKey": SECRET, "Token": SECRET, "Expiration": expiry}
        google = {"access_token": SECRET, "expires_in": lifetime, "token_type": "Bearer"}
        if path == "/aws-sts":
            action = parse_qs(self.body.decode())["Action"][0]
            fields = "".join(f"<{k}>{v}</{k}>" for k, v in {**aws, "SessionToken": SECRET}.items())
            result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
            return f"<{action}Response>{result}</{action}Response>"
        milliseconds = int(datetime.datetime.now().timestamp() + lifetime) * 1000
        sso = {"accessKeyId": "ASIATEST", "secretAccessKey": SECRET, "sessionToken": SECRET}
        return {
            "/latest/api/token": SECRET,
            "/latest/meta-data/iam/security-credentials/": "role",
            "/latest/meta-data/iam/security-credentials/role": aws,
            "/container": aws,
            "/federation/credentials": {"roleCredentials": {**sso, "expiration": milliseconds}},
            "/oidc/token": {"accessToken": SECRET, "expiresIn": lifetime},
            "/oauth": google,
            "/google-sts": google,
            "/subject": SECRET,
            "/v1/projects/-/serviceAccounts/job@example.com:generateAccessToken": {
                "accessToken": SECRET,
                "expireTime": expiry,
            },
            "/projects/1": {"projectId": "project"},
            "/": "computeMetadata/",
            "/computeMetadata/v1/project/project-id": "project",
            "/computeMetadata/v1/instance/service-accounts/default/": {"email": "default", "scopes": []},
            "/computeMetadata/v1/instance/service-accounts/default/token": google,
        }.get(path)


class TlsProxy(FaultProxy):
    """A `FaultProxy` on https, which google-auth demands of IAM. `pem` holds its key and certificate."""

    def __init__(self, location, pem):
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(pem)
        super().__init__(location)
        self.url = self.url.replace("http:", "https:")

    def get_request(self):
        connection, address = super().get_request()
        return self.context.wrap_socket(connection, server_side=True), address


def key_and_certificate():
    """A fresh private key, and its self-signed certificate for 127.0.0.1, both as PEM."""
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    name = x509.Name.from_rfc4514_string("CN=loopback")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private.decode(), certificate.public_bytes(pem).decode()


def confine_to_loopback(monkeypatch):
    """Fail the test before an SDK looks up any other address."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **keywords):
        if host != "127.0.0.1":
            pytest.fail(f"An SDK was about to reach {host}.")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
