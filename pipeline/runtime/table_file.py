"""A SQLite file with one table of named values, which is read whole and mends itself. Every call blocks."""

import sqlite3
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from pipeline.runtime.database import check_pages, open_database, set_aside_or_raise

V = TypeVar("V")


@dataclass(frozen=True)
class Table(Generic[V]):
    name: str
    columns: tuple[str, ...]  # the first is `name`
    format: int
    schema: str
    to_row: Callable[[str, V], tuple[object, ...]]
    from_row: Callable[..., tuple[str, V]]  # gets each column as bytes, and raises Damaged


class TableFile(Generic[V]):
    """Its calls raise sqlite3.Error or OSError, unless a new file cures the fault. Make one call at a time."""

    def __init__(self, path: Path, table: Table[V]) -> None:
        self._path, self._table = path, table
        self.was_damaged = False  # `load` had to set the file aside, so its values are lost
        self.in_doubt: set[str] = set()  # of writes that failed, and may yet have reached the disk
        self._saved: dict[str, V] = {}  # what the file holds, from which a new one is made

    def load(self) -> dict[str, V]:
        try:
            self._saved = self._read() if self._path.exists() else {}
        except sqlite3.Error as error:
            set_aside_or_raise(self._path, error)
            self.was_damaged = True
        return dict(self._saved)

    def write(self, changes: Mapping[str, V | None]) -> None:
        """All or nothing, and durable when it returns. None forgets a name. It also takes back what is in doubt."""
        with_repairs = {**{name: self._saved.get(name) for name in self.in_doubt}, **changes}
        self.in_doubt.update(changes)
        try:
            self._apply(with_repairs)
        except sqlite3.Error as error:
            set_aside_or_raise(self._path, error)
            self._apply(with_repairs)
        self.in_doubt.clear()
        for name, value in changes.items():
            if value is None:
                self._saved.pop(name, None)
            else:
                self._saved[name] = value

    def _open(self, alone: bool = False) -> closing[sqlite3.Connection]:
        """The file is opened each time, so that one which was moved or deleted meanwhile is noticed."""
        return closing(open_database(self._path, self._table.format, self._table.schema, alone))

    def _read(self) -> dict[str, V]:
        table = self._table
        columns = ", ".join(f"ifnull(CAST({column} AS BLOB), x'')" for column in table.columns)
        with self._open(alone=True) as database:
            check_pages(database)
            rows = database.execute(f"SELECT {columns} FROM {table.name}").fetchall()
        return dict(table.from_row(*row) for row in rows)

    def _apply(self, changes: Mapping[str, V | None]) -> None:
        table = self._table
        with self._open() as database, database:
            if not database.execute(f"SELECT 1 FROM {table.name} LIMIT 1").fetchone():  # it may be a new file
                changes = {**self._saved, **changes}
            kept = [table.to_row(name, value) for name, value in changes.items() if value is not None]
            database.executemany(f"REPLACE INTO {table.name} VALUES ({', '.join('?' * len(table.columns))})", kept)
            if gone := [(name,) for name, value in changes.items() if value is None]:
                database.executemany(f"DELETE FROM {table.name} WHERE name = ?", gone)
