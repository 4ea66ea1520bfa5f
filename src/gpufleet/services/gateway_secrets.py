"""A gateway's client keys and its certificate, as read and judged on the control machine."""

import hashlib
import ipaddress
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from gpufleet.settings import Invalid, LocalPath, Secret, Settings

# cryptography takes long to import, and most commands do not need it.
if TYPE_CHECKING:
    from cryptography import x509

WARNING_DAYS = 21
LEAST_RSA_BITS = 2048
RENEW = "Renew it, and deploy."


@dataclass(frozen=True)
class ClientKeys:
    """One secret for all, so that no rollback brings a client back. Hosts get only digests."""

    keys: dict[str, list[Secret]]

    def read(self, workspace: Path) -> str:
        clients: dict[str, str] = {}
        for client, secrets in self.keys.items():
            for secret in secrets:
                digest = hashlib.sha256(secret.read(workspace).encode()).hexdigest()
                if clients.setdefault(digest, client) != client:
                    raise Invalid(f"{clients[digest]} and {client} have the same key", "Give each client its own.")
        return json.dumps(clients, sort_keys=True)


def end_of(certificate: "x509.Certificate") -> tuple[timedelta, str]:
    """How long it is still valid, and that in words."""
    end = certificate.not_valid_after_utc
    left = end - datetime.now(UTC)
    return left, f"{'expired' if left.days < 0 else 'expires'} on {end:%Y-%m-%d at %H:%M} UTC"


class Tls(Settings):
    cert: LocalPath
    key: Secret

    def chain(self, workspace: Path) -> "list[x509.Certificate]":
        from cryptography import x509

        text = Secret(file=self.cert).text(workspace)
        try:
            return x509.load_pem_x509_certificates(text.encode())
        except ValueError:
            fix = "Give the server's certificate as PEM, followed by any intermediate ones."
            raise Invalid(f"{self.cert} holds no certificate", fix) from None

    def is_for(self, workspace: Path, address: str) -> bool:
        """Whether a client that calls this address accepts the certificate's names."""
        try:
            wanted = {str(ipaddress.ip_address(address))}
        except ValueError:
            wanted = {address.lower(), f"*.{address.lower().partition('.')[2]}"}
        return bool(wanted.intersection(self.names(workspace)))

    def names(self, workspace: Path) -> list[str]:
        from cryptography import x509

        values = [one.value for one in self.chain(workspace)[0].extensions]
        names = [name for one in values if isinstance(one, x509.SubjectAlternativeName) for name in one]
        return [str(name.value).lower() for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]

    def read(self, workspace: Path) -> str:
        """The chain and its key in one text, so that a host never has one without the other."""
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
        from cryptography.hazmat.primitives.serialization import (
            Encoding,
            NoEncryption,
            PrivateFormat,
            load_pem_private_key,
        )

        chain, text = self.chain(workspace), self.key.text(workspace).encode()
        try:
            key = load_pem_private_key(text, password=None)
        except TypeError:
            raise Invalid(f"{self.key.source} has a passphrase", "Remove it: openssl pkey -in OLD -out NEW") from None
        except (ValueError, UnsupportedAlgorithm):
            raise Invalid(f"{self.key.source} holds no private key", "Give the certificate's key as PEM.") from None
        if key.public_key() != chain[0].public_key():
            fix = "Give a certificate and its own key, with the server's certificate first in its file."
            raise Invalid(f"{self.key.source} is not the key of {self.cert}", fix)
        if isinstance(key, RSAPrivateKey) and key.key_size < LEAST_RSA_BITS:
            raise Invalid(f"{self.key.source} has only {key.key_size} bits", f"Make one of {LEAST_RSA_BITS} or more.")
        left, end = end_of(chain[0])
        if left.days < 0:
            raise Invalid(f"{self.cert} {end}", RENEW)
        if (start := chain[0].not_valid_before_utc) > datetime.now(UTC):
            raise Invalid(f"{self.cert} is not valid before {start:%Y-%m-%d %H:%M} UTC", "Deploy it then.")
        parts = [one.public_bytes(Encoding.PEM) for one in chain]
        return b"".join([*parts, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())]).decode()
