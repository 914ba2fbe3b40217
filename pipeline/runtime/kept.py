"""Named values that outlive the gateway, in a SQLite file that is written off the event loop."""

import asyncio
import logging
import sqlite3
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.runtime.database import Damaged
from pipeline.runtime.table_file import Table, TableFile

log = logging.getLogger(__name__)

FORMAT = 1
_SCHEMA = "CREATE TABLE kept (name TEXT PRIMARY KEY, value BLOB NOT NULL, checksum INTEGER NOT NULL)"

Changes = Mapping[str, bytes | None]  # None forgets the name


class KeptValues:
    """There is no file and no thread until they are needed. Calls reach the disk in the order in which they begin."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error = ""  # why the last call failed, if it did
        self._file = TableFile(path, _TABLE)
        self._thread = ThreadPoolExecutor(1, path.stem)

    @property
    def was_damaged(self) -> bool:
        """`load` had to set the file aside, so its values are lost."""
        return self._file.was_damaged

    def load(self) -> dict[str, bytes]:
        """Blocks. Call it before the first `save`. Raises OSError for a file that is whole but cannot be read."""
        try:
            values = self._file.load()
        except (sqlite3.Error, OSError) as error:
            raise self._failure("read", error) from error
        self.error = ""
        return values

    async def save(self, changes: Changes) -> None:
        """All or nothing, and on the disk when it returns. Raises OSError. The first of a run of failures is logged."""
        await asyncio.wrap_future(self._thread.submit(self._write, dict(changes)))

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _write(self, changes: Changes) -> None:
        try:
            self._file.write(changes)
        except (sqlite3.Error, OSError) as error:
            raise self._failure("written", error) from error
        if self.error:
            self.error = ""
            log.info("%s can be written again", self.path)

    def _failure(self, verb: str, error: Exception) -> OSError:
        message = f"{self.path} cannot be {verb}: {error}"
        if not self.error:
            log.error("%s", message)
        self.error = message
        return OSError(message)


def _checksum(name: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(name))


def _to_row(name: str, value: bytes) -> tuple[str, bytes, int]:
    return name, value, _checksum(name.encode(), value)


def _from_row(name: bytes, value: bytes, checksum: bytes) -> tuple[str, bytes]:
    if b"%d" % _checksum(name, value) != checksum:
        raise Damaged("a value does not match its checksum")  # SQLite itself checks only its own structure
    return name.decode(), value


_TABLE = Table("kept", ("name", "value", "checksum"), FORMAT, _SCHEMA, _to_row, _from_row)
