"""Self-signed certificates."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_certificate(folder, *names, days=90, since=-400, key=None, passphrase=None):
    """Write cert.pem and key.pem, and return them as a gateway's `tls`."""
    key, now = key or ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"test {x509.random_serial_number() % 10**9}")])
    alternatives = [
        x509.IPAddress(ipaddress.ip_address(one)) if one[0].isdigit() else x509.DNSName(one) for one in names
    ]
    start, end = now + timedelta(since), now + timedelta(days, hours=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), start, end)
    certificate = builder.add_extension(x509.SubjectAlternativeName(alternatives), False).sign(key, hashes.SHA256())
    pem, lock = serialization.Encoding.PEM, serialization.NoEncryption()
    lock = serialization.BestAvailableEncryption(passphrase) if passphrase else lock
    folder.mkdir(exist_ok=True)
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
    return {"cert": str(folder / "cert.pem"), "key": {"file": str(folder / "key.pem")}}
