"""TLS 1.3 settings. A certificate here only names a key: the proof of the token says whether to trust it."""

import datetime
import functools
import hashlib
import secrets
import ssl
import tempfile
from typing import NamedTuple

ALPN = "atoll-channel"
"""What a caller names in its TLS ClientHello, so that a port can tell it from an HTTPS client."""


class ListenerIdentity(NamedTuple):
    context: ssl.SSLContext
    certificate_hash: bytes


def hash_certificate(der: bytes) -> bytes:
    return hashlib.sha256(der).digest()


@functools.cache
def caller_context() -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def new_identity() -> ListenerIdentity:
    """A fresh key and a self-signed certificate, which last as long as one listener."""
    # Imported here, since a run that listens on no port should not pay for it in memory.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "atoll")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now,
        not_valid_after=now + datetime.timedelta(days=3650),
    ).sign(key, hashes.SHA256())

    # `ssl` loads keys only from files, so the key is written under a password that never leaves memory.
    password = secrets.token_hex(32).encode()
    pem = serialization.Encoding.PEM
    encryption = serialization.BestAvailableEncryption(password)
    context = _context(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    with tempfile.NamedTemporaryFile(suffix=".pem") as file:
        file.write(certificate.public_bytes(pem))
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return ListenerIdentity(context, hash_certificate(certificate.public_bytes(serialization.Encoding.DER)))


def _context(side: ssl._SSLMethod) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols([ALPN])
    return context
