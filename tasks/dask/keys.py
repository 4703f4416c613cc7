"""The TLS key of a cluster that shardfit starts. Whoever lacks it cannot reach the scheduler or a worker."""

from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from distributed import Security

_ROLES = ("client", "scheduler", "worker")
# The key ends with its process. Dates could only lock a worker out of a long run, or after the clock is set back.
_VALID_FROM = datetime(2000, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, tzinfo=UTC)


def temporary_keys() -> Security:
    """Make keys in memory. `Security.temporary` does the same, but its RSA key can take half a second to find."""
    return _for_all_roles(*_new_pair())


def keys_in(folder: Path) -> Security:
    """Make keys in a file that only this user can read, for workers that are started by a command."""
    file = folder / "keys.pem"
    file.touch(0o600)
    file.write_text("".join(_new_pair()))
    return _for_all_roles(str(file), str(file))


def _new_pair() -> tuple[str, str]:
    """Make a self-signed certificate and its private key, both in PEM format."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=shardfit")
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
    signed = unsigned.not_valid_before(_VALID_FROM).not_valid_after(_VALID_UNTIL).sign(key, hashes.SHA256())
    certificate = signed.public_bytes(Encoding.PEM).decode()
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    return certificate, secret


def _for_all_roles(certificate: str, secret: str) -> Security:
    """Use one certificate as the authority, and for the client, the scheduler and the workers."""
    return Security(
        require_encryption=True,
        tls_ca_file=certificate,
        **{f"tls_{role}_cert": certificate for role in _ROLES},
        **{f"tls_{role}_key": secret for role in _ROLES},
    )
