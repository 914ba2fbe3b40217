"""SQLite files under the state directory, with a format version. A damaged one is set aside, and never repaired."""

import logging
import re
import sqlite3
import zlib
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from pipeline.runtime.state_files import replace_file, sync_directory

log = logging.getLogger(__name__)

SIDE_FILES = ("-wal", "-shm", "-journal")
MAX_SET_ASIDE = 3  # of each store, so that failing flash does not fill up with them
_SET_ASIDE = re.compile(r".+\.damaged-\d+")
_uri = lru_cache(Path.as_uri)  # some stores are opened for each write


class Damaged(sqlite3.DatabaseError):
    """For damage that SQLite itself does not raise."""


def is_damage(error: BaseException) -> bool:
    """As against a full disk, a lock or a newer format, which leave the file as good as it was."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or isinstance(error, Damaged | zlib.error)


def open_database(
    path: Path, version: int, schema: str | None = None, alone: bool = False, upgrades: Mapping[int, str] = {}
) -> sqlite3.Connection:
    """Given the schema of a new file, it opens for writing, durably. Raises sqlite3.Error or OSError.

    `alone` locks others out. SQLite then needs no index file beside it, and so can read on a full disk.
    `upgrades` has the script that makes `version` of each older format. Only a writer runs it.
    """
    if schema and not path.exists():
        _create(path.resolve(), version, schema)
    database = _connect(path, "rw" if schema else "ro")
    try:
        if alone:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
        if (found := _format_of(database)) != version and found not in upgrades:
            raise sqlite3.DatabaseError(f"it has format {found}, and this version of Ringway reads format {version}")
        if schema:
            database.executescript(
                f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = {2**23}"
            )
            if found != version:
                database.executescript(f"BEGIN IMMEDIATE; {upgrades[found]}; PRAGMA user_version = {version}; COMMIT")
    except BaseException:
        database.close()
        raise
    return database


def check_pages(database: sqlite3.Connection) -> None:
    """Reads the whole file, and raises if it is damaged."""
    (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise Damaged(verdict.splitlines()[-1])


def open_any_format(path: Path) -> sqlite3.Connection:
    """For reading pages, whatever they mean."""
    database = _connect(path, "ro")
    try:
        _format_of(database)
    except BaseException:
        database.close()
        raise
    return database


def set_aside(path: Path, cause: BaseException) -> None:
    """Makes way for a new file. Close the old one first."""
    path = path.resolve()  # a link to another disk must stay
    earlier = files_set_aside(path.parent, path.name)
    kept = path.with_name(f"{path.name}.damaged-{max(map(_number, earlier), default=0) + 1}")
    for suffix in ("", *SIDE_FILES):
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{kept}{suffix}")
    log.error("%s is damaged (%s). It is set aside as %s, and a new one begins", path, cause, kept.name)
    for least in sorted(earlier, key=lambda file: file.stat().st_size, reverse=True)[MAX_SET_ASIDE - 1 :]:
        _remove(least)
        log.warning("%s is deleted, since only %d damaged files are kept", least, MAX_SET_ASIDE)
    sync_directory(path.parent)


def files_set_aside(directory: Path, store: str = "*") -> list[Path]:
    """Also beside the stores that are links to another place."""
    places = {directory, *(file.resolve().parent for file in directory.glob("*.sqlite") if file.is_symlink())}
    found = (file for place in places for file in place.glob(f"{store}.damaged-*"))
    return sorted(file for file in found if _SET_ASIDE.fullmatch(file.name))


def _number(file: Path) -> int:
    return int(file.name.rpartition("-")[2])


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{_uri(path.absolute())}?mode={mode}", uri=True, check_same_thread=False)


def _format_of(database: sqlite3.Connection) -> int:
    (found,) = database.execute("PRAGMA user_version").fetchone()
    if not found:
        raise Damaged("it is empty")
    return int(found)


def _create(path: Path, version: int, schema: str) -> None:
    """The file appears whole, so an empty one can only be a damaged one."""
    _remove(path)  # SQLite would apply the log of a file that was moved away
    with closing(sqlite3.connect(":memory:")) as new:
        new.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; {schema}; PRAGMA user_version = {version}")
        replace_file(path, new.serialize(), 0o640)


def _remove(path: Path) -> None:
    for suffix in ("", *SIDE_FILES):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def set_aside_or_raise(path: Path, error: sqlite3.Error) -> None:
    """Only damage is cured by a new file."""
    if not is_damage(error):
        raise error
    set_aside(path, error)
