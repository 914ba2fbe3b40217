"""OPC UA application certificates, for the server and for the client driver."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pipeline.formats.text import printable
from pipeline.model.errors import UserError

E = TypeVar("E", bound=x509.ExtensionType)

_MAX_FILE_SIZE = 2**24
_VALID_FOR = timedelta(days=20 * 365)
# A box may first start with any date on its clock, and clients' clocks are wrong too.
_VALID_FROM = datetime(2000, 1, 1, tzinfo=UTC)
_SURELY_PAST = datetime(2026, 1, 1, tzinfo=UTC)
_PEM_BLOCK = re.compile(rb"-----BEGIN (CERTIFICATE|X509 CRL|PKCS7)-----[^-]*-----END \1-----")


class Credentials(NamedTuple):
    certificate: x509.Certificate
    key: rsa.RSAPrivateKey
    issuers: tuple[x509.Certificate, ...] = ()  # its chain, from the nearest authority up


def der(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.DER)


def thumbprint(certificate: x509.Certificate) -> str:
    """SHA-1, which is what OPC UA clients show. Trust compares the whole certificate."""
    return certificate.fingerprint(hashes.SHA1()).hex()


def subject(certificate: x509.Certificate) -> str:
    """Fit to print, whoever wrote it."""
    try:
        text = certificate.subject.rfc4514_string()
    except ValueError:
        return "(unreadable)"
    return printable(text[:200])


def application_uris(certificate: x509.Certificate) -> list[str]:
    return [name.value for name in alternative_names(certificate) if isinstance(name, x509.UniformResourceIdentifier)]


def has_usable_key(certificate: x509.Certificate) -> bool:
    """As all the policies on offer demand."""
    try:
        key = certificate.public_key()
    except (ValueError, UnsupportedAlgorithm):
        return False
    return isinstance(key, rsa.RSAPublicKey) and 2048 <= key.key_size <= 4096


def split_chain(content: bytes, most: int = 1000) -> list[x509.Certificate]:
    """DER certificates, one after another, as OPC UA sends them. It ends at the first that cannot be read."""
    chain: list[x509.Certificate] = []
    start = 0
    with suppress(ValueError, IndexError, x509.InvalidVersion):
        while start < len(content) and len(chain) < most:
            head = 2 + (content[start + 1] & 0x7F)  # no certificate is small enough for the short form of a length
            end = start + head + int.from_bytes(content[start + 2 : start + head])
            chain.append(x509.load_der_x509_certificate(content[start:end]))
            start = end
    return chain


def read_pki_file(path: Path) -> tuple[list[x509.Certificate], list[x509.CertificateRevocationList]]:
    """The certificates and revocation lists of a DER, PEM or PKCS #7 file."""
    if path.stat().st_size > _MAX_FILE_SIZE:
        raise UserError(f"{path} is over {_MAX_FILE_SIZE // 2**20} MiB, which is too large for certificates.")
    content = path.read_bytes()
    if certificates := split_chain(content):
        return certificates, []
    with suppress(ValueError):
        return [], [x509.load_der_x509_crl(content)]
    from cryptography.hazmat.primitives.serialization import pkcs7  # it brings most of `email` with it

    with suppress(ValueError, UnsupportedAlgorithm):
        return pkcs7.load_der_pkcs7_certificates(content), []
    lists = []
    with suppress(ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        for block in _PEM_BLOCK.finditer(content):
            if block[1] == b"X509 CRL":
                lists.append(x509.load_pem_x509_crl(block[0]))
            elif block[1] == b"PKCS7":
                certificates += pkcs7.load_pem_pkcs7_certificates(block[0])
            else:
                certificates.append(x509.load_pem_x509_certificate(block[0]))
        if certificates or lists:
            return certificates, lists
    raise UserError(f"{path} is not a certificate in DER or PEM form.")


def read_certificates(path: Path) -> list[x509.Certificate]:
    if certificates := read_pki_file(path)[0]:
        return certificates
    raise UserError(f"{path} is a revocation list, not a certificate.")


def read_certificate(path: Path) -> x509.Certificate:
    """Of a chain, the first."""
    return read_certificates(path)[0]


def self_signed(key: rsa.RSAPrivateKey, title: str, uri: str, hosts: Iterable[x509.GeneralName]) -> x509.Certificate:
    """An application instance certificate, as OPC 10000-6, 6.2.2 has it."""
    common_name = title.encode()[:64].decode(errors="ignore")
    name = x509.Name(
        [x509.NameAttribute(NameOID.COMMON_NAME, common_name), x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Ringway")]
    )
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=True,
        key_encipherment=True,
        data_encipherment=True,
        key_cert_sign=True,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    purposes = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    return (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(max(datetime.now(UTC), _SURELY_PAST) + _VALID_FOR)
        .add_extension(x509.SubjectAlternativeName([x509.UniformResourceIdentifier(uri), *dict.fromkeys(hosts)]), False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        .add_extension(usage, True)
        .add_extension(purposes, False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), False)
        .sign(key, hashes.SHA256())
    )


def supplied(certificate_path: Path, key_path: Path) -> Credentials:
    """The file may also hold the certificate's authorities, in any order."""
    found, key = read_certificates(certificate_path), read_key(key_path)
    certificate = next((each for each in found if has_usable_key(each) and each.public_key() == key.public_key()), None)
    if certificate is None:
        raise UserError(f"{certificate_path} needs an RSA key of 2048 to 4096 bits, and {key_path} must be that key.")
    if not application_uris(certificate):
        raise UserError(f"{certificate_path} has no application URI among its subject alternative names.")
    chain = [certificate]
    while issuer := next((each for each in found if each.subject == chain[-1].issuer and each not in chain), None):
        chain.append(issuer)
    return Credentials(certificate, key, tuple(chain[1:]))


def read_key(path: Path) -> rsa.RSAPrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(path.read_bytes(), None)
        if isinstance(key, rsa.RSAPrivateKey):
            return key
    raise UserError(f"{path} is not an unencrypted RSA key in PEM form.")


def extension(owner: x509.Certificate | x509.CertificateRevocationList, kind: type[E]) -> E | None:
    """Raises ValueError and others if the extensions are malformed."""
    return next((each.value for each in owner.extensions if isinstance(each.value, kind)), None)


def alternative_names(certificate: x509.Certificate) -> list[x509.GeneralName]:
    with suppress(x509.DuplicateExtension, x509.UnsupportedGeneralNameType, ValueError):
        return list(extension(certificate, x509.SubjectAlternativeName) or ())
    return []
