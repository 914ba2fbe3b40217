"""A state directory and its config as one tar file, taken while the gateway runs."""

import gzip
import io
import os
import shutil
import socket
import sqlite3
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

import redis

from pipeline.config.sections.gateway import GatewaySettings
from pipeline.config.sections.spool import SPOOL_DIRECTORY
from pipeline.config.sources import Sources
from pipeline.jobs.store.server import NOTES, restored_marker, socket_path
from pipeline.model.errors import UserError
from pipeline.runtime.database import SIDE_FILES, files_set_aside, is_damage, open_any_format
from pipeline.runtime.sockets import short_path
from pipeline.runtime.state_files import LOGINS_FILE, sync_directory
from pipeline.supervisor.instance import claim_state_dir
from pipeline.supervisor.last_good import LAST_GOOD_FILE, REFUSAL_FILE, unzipped, zipped

_FORMAT_FILE, _FORMAT = "ringway-backup-format", b"2\n"
_FORMATS = (b"1\n", _FORMAT)  # the first had no config
_CONFIG_FILE = "ringway-config.zip"  # next after the format
# A new box must not fall back on the config of the old one, and a restore must not undo a logout.
_OF_THIS_BOX = (LAST_GOOD_FILE, REFUSAL_FILE, LOGINS_FILE)
_OF_THE_FILE_SYSTEM = "lost+found"  # where state_dir is a disk of its own
_ASK_EVERY = 0.005  # seconds, while Redis saves


def back_up(settings: GatewaySettings, target: Path, sources: Sources | None = None) -> list[Path]:
    """Returns the damaged stores, which are left out.

    The file appears only when it is whole, and only its owner can read it, since it holds keys.
    """
    state_dir = settings.state_dir
    if not state_dir.is_dir():
        raise UserError(f"there is nothing to back up: {state_dir} does not exist")
    if target.exists():
        raise UserError(f"{target} exists; name a new file")
    if not target.parent.is_dir():
        raise UserError(f"there is no directory {target.parent}")
    damaged = files_set_aside(state_dir)
    files = sorted(path for path in _files_in(state_dir) if path not in damaged and path.name not in _OF_THIS_BOX)
    # By the time of a restore the far ends have had what waits now, and must not be sent it again.
    files = [path for path in files if not path.is_relative_to(state_dir / SPOOL_DIRECTORY)]
    files = [path for path in files if path.parent != state_dir / NOTES]
    with TemporaryDirectory(dir=target.parent) as scratch, NamedTemporaryFile(dir=scratch, delete=False) as draft:
        with tarfile.open(fileobj=draft, mode="w:gz", compresslevel=1, dereference=True) as archive:
            _add_bytes(archive, _FORMAT_FILE, _FORMAT)
            if sources:
                _add_bytes(archive, _CONFIG_FILE, zipped(sources))
            jobs = socket_path(settings).parent
            if dump := _dump_redis(socket_path(settings)):
                files = [path for path in files if not path.is_relative_to(jobs)]
                archive.add(dump, str(jobs.relative_to(state_dir) / "appendonly.aof"))  # Redis reads a dump as a log
                dump.unlink()
            for path in files:
                try:
                    _add(archive, path, str(path.relative_to(state_dir)), Path(scratch))
                except sqlite3.Error as error:
                    if not is_damage(error):
                        raise UserError(f"{path}: {error}") from None
                    damaged.append(path)
        draft.flush()
        os.fsync(draft.fileno())
        Path(draft.name).rename(target)
    sync_directory(target.parent)
    return damaged


def _add_bytes(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), 0o600
    archive.addfile(member, io.BytesIO(content))


def _files_in(directory: Path) -> Iterator[Path]:
    """Also through links, and raising if a folder cannot be read: a backup with one missing would look whole."""
    for path in directory.iterdir():
        if path.is_file():
            yield path
        elif path.is_dir() and path.name != _OF_THE_FILE_SYSTEM:
            yield from _files_in(path)


def _add(archive: tarfile.TarFile, path: Path, name: str, scratch: Path) -> None:
    """A database changes in place. Other files are replaced whole, so size and content must come from one opening."""
    if path.suffix == ".sqlite":
        archive.add(_copy_database(path, scratch), name)
    elif not path.name.endswith(SIDE_FILES):
        try:
            file = path.open("rb")
        except FileNotFoundError:  # removed since it was listed
            return
        with file:
            archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)


def _copy_database(path: Path, scratch: Path) -> Path:
    copy = scratch / "database"
    copy.unlink(missing_ok=True)
    with closing(open_any_format(path)) as live, closing(sqlite3.connect(copy)) as to:
        live.backup(to)
    return copy


def _dump_redis(path: Path) -> Path | None:
    """None if our own server is not running, and its files are therefore at rest."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(short_path(path))
    except (FileNotFoundError, ConnectionRefusedError):
        return None
    try:
        with redis.Redis(unix_socket_path=short_path(path)) as server:
            while (about := server.info("persistence"))["rdb_bgsave_in_progress"] or about["aof_rewrite_in_progress"]:
                time.sleep(_ASK_EVERY)
            server.bgsave(schedule=False)
            while (about := server.info("persistence"))["rdb_bgsave_in_progress"]:
                time.sleep(_ASK_EVERY)
    except redis.RedisError as error:
        raise UserError(f"the job store could not be saved: {error}") from None
    if about["rdb_last_bgsave_status"] != "ok":
        raise UserError(f"Redis could not write a copy of the job store in {path.parent}; is the disk full?")
    return path.with_name("dump.rdb")


def restore(settings: GatewaySettings, source: Path) -> None:
    """Into a state directory that holds nothing, so that nothing is lost."""
    state_dir = settings.state_dir
    with claim_state_dir(state_dir):
        if any(not path.is_socket() and path.name != _OF_THE_FILE_SYSTEM for path in state_dir.iterdir()):
            raise UserError(f"{state_dir} is not empty: move what it holds away first")
        with TemporaryDirectory(dir=state_dir) as scratch:
            unpacked, owner = Path(scratch), state_dir.stat()
            _unpack(source, unpacked)
            if (marker := restored_marker(unpacked)).parent.is_dir():
                marker.touch()  # its jobs may have run since, so none goes on by itself
            for path in unpacked.rglob("*"):
                path.chmod(0o700 if path.is_dir() else 0o600)
                if os.geteuid() == 0:
                    os.chown(path, owner.st_uid, owner.st_gid)
            os.sync()  # a power cut must not leave files in place that are still empty
            for path in list(unpacked.iterdir()):
                path.rename(state_dir / path.name)
    os.sync()


def config_in(source: Path) -> Sources | None:
    """None for a backup that has none."""
    with _opened(source) as archive:
        member = archive.next()
        if not (member and member.name == _CONFIG_FILE and (content := archive.extractfile(member))):
            return None
        if not (copy := unzipped(io.BytesIO(content.read()))):
            raise UserError(f"{source} is damaged: the config in it cannot be read")
        return copy[1]


def _unpack(source: Path, directory: Path) -> None:
    with _opened(source) as archive:
        for member in archive.getmembers()[1:]:
            path = (directory / member.name).resolve()
            content = archive.extractfile(member) if member.isfile() else None
            if content is None or not path.is_relative_to(directory.resolve()):
                raise UserError(f"{source} holds {member.name!r}, which no backup does")
            if member.name != _CONFIG_FILE:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
        while archive.fileobj.read(2**16):  # to its end, where gzip checks the sum
            pass


@contextmanager
def _opened(source: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(source, "r:gz") as archive:
            first = archive.next()
            content = archive.extractfile(first) if first and first.name == _FORMAT_FILE else None
            if content is None or content.read(100) not in _FORMATS:
                raise UserError(f"{source} is not a backup that this version of Ringway reads")
            yield archive
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{source} is damaged, or is no backup: {error}") from None
