"""How far each output has come, and the two files that keep it.

`ledger` is replaced whole, at a start, a reload and a stop. `progress` has the same form, and is overwritten in place
while a backlog is on disk: that is quick enough for each confirmation, and it needs no room on a full disk. The newer
of the two that is whole counts. Each is a line with the CRC-32 of the next, and a line of JSON.
"""

import json
import logging
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.model.errors import UserError
from pipeline.model.output import Position
from pipeline.outputs.spool.entries import LayoutId
from pipeline.runtime.state_files import overwrite_file, replace_file, sync_file

log = logging.getLogger(__name__)

FORMAT = 1  # of everything in the spool's directory


@dataclass
class Account:
    """One output's. Totals are those of `Stamp.totals`, and times are nanoseconds since 1970."""

    position: Position = 0  # confirmed
    time: int = 0
    total: int = 0
    layout: LayoutId = 0
    given_time: int = 0  # the far end may hold what came until then, though it has not confirmed it
    waiting_since: int = 0  # when its backlog began
    written_total: int = 0  # as of the last entry on disk
    dropped_total: int = 0  # as of the last entry that had to make room
    dropped_time: int = 0
    marked_time: int = 0  # when a reload last took tags away from it
    lost: int = 0  # as far as the far end has been told
    gaps: int = 0
    set_aside: int = 0
    removed_at: Position | None = None  # its backlog up to there is kept, in case it is configured again


@dataclass
class Ledger:
    sequence: int = 0
    running: bool = False  # so at a start: the last run did not end with all its tags Bad and all its entries saved
    writing: bool = False  # entries were going to disk, so that the last of them tells when the record ended
    next_start: Position = 0
    time: int = 0  # of the last entry that is known
    layout: LayoutId = 0
    age: int = 0  # these two are the AgeClock's
    age_wall: int = 0
    accounts: dict[str, Account] = field(default_factory=dict)

    def encode(self) -> bytes:
        self.sequence += 1
        accounts = {name: vars(account) for name, account in self.accounts.items()}
        line = json.dumps({"format": FORMAT} | vars(self) | {"accounts": accounts}).encode()
        return b"%08x\n%s\n" % (zlib.crc32(line), line)


class LedgerFiles:
    def __init__(self, directory: Path) -> None:
        self._ledger, self._progress = directory / "ledger", directory / "progress"

    def load(self) -> Ledger | None:
        """None if there is none that is whole."""
        found = [fields for path in (self._ledger, self._progress) if (fields := _read(path))]
        if not found:
            return None
        fields = max(found, key=lambda each: each["sequence"])
        if (version := fields.pop("format")) > FORMAT:
            raise UserError(
                f"the spool in {self._ledger.parent} has format {version}, from a newer Ringway; "
                "install that again, or move the directory away to start without its backlog"
            )
        accounts = {name: Account(**each) for name, each in fields.pop("accounts").items()}
        return Ledger(**fields, accounts=accounts)

    def save(self, encoded: bytes) -> None:
        replace_file(self._ledger, encoded)
        if not self._progress.exists():
            replace_file(self._progress, encoded.ljust(2 * len(encoded)))

    def note(self, encoded: bytes) -> None:
        """Outlasts a kill at once, and a power cut after `sync`."""
        overwrite_file(self._progress, encoded)

    def sync(self) -> None:
        with suppress(FileNotFoundError):  # nothing has been noted
            sync_file(self._progress)


def _read(path: Path) -> dict[str, Any] | None:
    try:
        checksum, _, rest = path.read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    line = rest.partition(b"\n")[0]
    if checksum != b"%08x" % zlib.crc32(line):
        log.warning("%s is damaged, so an output may be sent some records again", path)
        return None
    return dict(json.loads(line))
