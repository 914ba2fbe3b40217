"""Keeps the state of alarms on disk, written off the event loop."""

import asyncio
import json
import logging
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.logic.alarms.condition import SAVED, Refusal
from pipeline.runtime.database import Damaged
from pipeline.runtime.table_file import Table, TableFile
from pipeline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

FORMAT = 1
_SCHEMA = "CREATE TABLE alarms (name TEXT PRIMARY KEY, state TEXT NOT NULL) WITHOUT ROWID"
_GATHER = 0.2  # seconds for which changes that nobody waits for are gathered
_RETRY = 10.0

State = dict[str, Any]
Changes = dict[str, State | None]  # by alarm; None forgets it


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = TableFile(path, _TABLE)
        self._unsaved: Changes = {}
        self.lock = asyncio.Lock()  # whoever holds it is the only one to write
        self._tasks = Tasks()
        self._timer: asyncio.TimerHandle | None = None
        self.error = ""

    def load(self) -> dict[str, State]:
        try:
            return self._file.load()
        except (sqlite3.Error, OSError) as error:
            self._fail("read", error)
            return {}

    def note(self, name: str, state: State | None) -> None:
        self._unsaved[name] = state
        self._save_in(_GATHER)

    async def keep(self, proposed: Changes) -> None:
        """With `lock` held: returns once states that are yet to come are durable. Raises Refusal."""
        if not await self._flush(proposed):
            raise Refusal("BadResourceUnavailable")

    async def close(self) -> None:
        await asyncio.shield(self._tasks.spawn(self._save()))
        if self._timer:
            self._timer.cancel()

    def _save_in(self, seconds: float) -> None:
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(seconds, lambda: self._tasks.spawn(self._save()))

    async def _save(self) -> None:
        async with self.lock:
            await self._flush({})

    async def _flush(self, proposed: Changes) -> bool:
        if self._timer:
            self._timer.cancel()
        noted, self._unsaved, self._timer = self._unsaved, {}, None
        if not (noted or proposed or self._file.in_doubt):
            return True
        try:
            await asyncio.to_thread(self._write, noted | proposed)
        except (sqlite3.Error, OSError) as error:
            self._unsaved = noted | self._unsaved  # the next write takes back what was only proposed
            self._fail("written", error)
            self._save_in(_RETRY)
            return False
        if self.error:
            self.error = ""
            log.info("alarm states are stored again")
        return True

    def _write(self, changes: Changes) -> None:
        self._file.write(changes)

    def _fail(self, verb: str, error: Exception) -> None:
        if not self.error:
            message = "alarm states do not survive a restart, and operators' actions are refused: %s cannot be %s: %s"
            log.error(message, self._path, verb, error)
        self.error = str(error)


def _from_row(name: bytes, text: bytes) -> tuple[str, State]:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        if "cnc" in (state := json.loads(text)) and state["condition"].keys() <= set(SAVED):
            return name.decode(), state
    raise Damaged("the state of an alarm makes no sense")


_TABLE = Table("alarms", ("name", "state"), FORMAT, _SCHEMA, lambda name, state: (name, json.dumps(state)), _from_row)
