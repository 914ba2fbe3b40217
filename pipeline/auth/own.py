"""The server's own certificate and key.

Clients trust one exact certificate, so neither the clock nor a damaged file replaces it. Each file has a kept copy.
"""

import fcntl
import ipaddress
import logging
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from pipeline.config.sections.opcua import OpcUaSettings
from pipeline.formats.certificates import (
    Credentials,
    alternative_names,
    application_uris,
    der,
    read_certificate,
    read_key,
    self_signed,
    supplied,
)
from pipeline.model.errors import UserError
from pipeline.runtime.state_files import make_directory, replace_file

log = logging.getLogger(__name__)


class ServerCertificate:
    def __init__(self, state_dir: Path, name: str, settings: OpcUaSettings) -> None:
        self._name, self._settings = name, settings
        self._folder = state_dir / "pki" / "own"
        self.path = settings.certificate or self._folder / "server.der"
        self._key_path = settings.private_key or self._folder / "server.key"
        self._certificate_paths = self.path, self._folder / "kept" / "server.der"
        self._key_paths = self._key_path, self._folder / "kept" / "server.key"

    def load(self) -> Credentials:
        """Makes or mends the files where it can. Raises UserError or OSError if there is no key to serve with."""
        if self._settings.certificate:
            return supplied(self.path, self._key_path)
        with self._locked():
            certificates, keys = self._certificates(), self._keys()
            if not keys:
                self.check_key()
            key = keys[0] if keys else _new_key()
            pairs = [
                Credentials(one, its) for one in certificates for its in keys if one.public_key() == its.public_key()
            ]
            if flaw := self._flaw(pairs[0].certificate) if pairs else "is lost, or belongs to another key":
                if keys:
                    log.warning(
                        "made a new server certificate, since the old one %s. Clients must trust it again", flaw
                    )
                return self._make(pairs[0].key if pairs else key)
            try:
                for path in self._save(pairs[0]):
                    log.warning("%s was missing or damaged, and is restored from its kept copy", path)
            except OSError as error:
                log.warning("could not keep a copy of the server's certificate: %s", error)
            return pairs[0]

    def renew(self) -> Credentials:
        """With a new key, since the old one may be lost or stolen."""
        if self._settings.certificate:
            raise UserError(f"The config names its own certificate. Have your authority renew {self.path}.")
        key = _new_key()
        with self._locked():
            return self._make(key)

    def current(self) -> x509.Certificate | None:
        """What is stored, with nothing made or mended."""
        return next(iter(self._certificates()), None)

    def check_key(self) -> None:
        """Raises what `load` would, with nothing made or mended."""
        if self._settings.certificate:
            supplied(self.path, self._key_path)
        elif not self._keys() and any(path.exists() for path in (*self._certificate_paths, *self._key_paths)):
            raise UserError(f"{self._key_path} is missing or damaged.")

    def application_uri(self) -> str:
        """It outlasts a renewal."""
        uris = (uri for certificate in self._certificates() for uri in application_uris(certificate))
        return next(uris, f"urn:{quote(socket.gethostname())}:ringway:{quote(self._name)}")

    def version(self) -> object:
        """Changes whenever the files do."""
        with suppress(OSError):
            return [(stat.st_ino, stat.st_ctime_ns) for stat in (self.path.stat(), self._key_path.stat())]
        return None

    def _certificates(self) -> list[x509.Certificate]:
        found = []
        for path in [self.path] if self._settings.certificate else self._certificate_paths:
            with suppress(OSError, UserError):
                found.append(read_certificate(path))
        return found

    def _keys(self) -> list[rsa.RSAPrivateKey]:
        """A key that cannot be opened for now is not a lost one, so that error is raised."""
        found = {}  # by content, since checking a key is slow
        for path in self._key_paths:
            with suppress(FileNotFoundError, UserError):
                if (content := path.read_bytes()) not in found:
                    found[content] = read_key(path)
        return list(found.values())

    def _wanted_names(self) -> list[x509.GeneralName]:
        return _host_names([self._settings.host, *self._settings.hostnames])

    def _flaw(self, certificate: x509.Certificate) -> str:
        missing = [str(host.value) for host in self._wanted_names() if host not in alternative_names(certificate)]
        return f"does not name {', '.join(missing)}" if missing else ""

    def _make(self, key: rsa.RSAPrivateKey) -> Credentials:
        hosts = [*self._wanted_names(), *_host_names(_names_of_this_box())]
        made = Credentials(self_signed(key, f"Ringway {self._name}", self.application_uri(), hosts), key)
        self._save(made)
        return made

    def _save(self, own: Credentials) -> list[Path]:
        """The copies go first, so that a matching pair is on the disk at every moment. Gives the others written."""
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        pem, written = own.key.private_bytes(*form), []
        for key_path, path in reversed(list(zip(self._key_paths, self._certificate_paths, strict=True))):
            for target, content, mode in (key_path, pem, 0o600), (path, der(own.certificate), 0o644):
                if not target.exists() or target.read_bytes() != content:
                    replace_file(target, content, mode)
                    written.append(target)
        return [path for path in written if path in (self.path, self._key_path)]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Or a gateway would restore what a command is just replacing."""
        make_directory(self._folder)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)


def _new_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(65537, 2048)


def _names_of_this_box() -> list[str]:
    import psutil  # only a start that makes a certificate needs it

    interfaces = psutil.net_if_addrs().values()
    addresses = [entry.address for entries in interfaces for entry in entries if entry.family == socket.AF_INET]
    return [name for name in (socket.gethostname(), "localhost", "127.0.0.1", "::1", *addresses) if name.isascii()]


def _host_names(hosts: Iterable[str]) -> list[x509.GeneralName]:
    names: list[x509.GeneralName] = []
    for host in hosts:
        try:
            if not (address := ipaddress.ip_address(host)).is_unspecified:
                names.append(x509.IPAddress(address))
        except ValueError:
            names.append(x509.DNSName(host.lower()))
    return names
