"""The numbers that an edge node keeps across restarts."""

import asyncio
import json
import logging
from pathlib import Path

from pipeline.model.output import OutputError
from pipeline.runtime.state_files import overwrite_file, replace_file, sync_file

log = logging.getLogger(__name__)

FORMAT = 1  # of every file in the output's directory
_FILE_SIZE = 128  # bytes, more than session.json ever holds


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise OutputError(f"{path} has format {version}, from a newer Ringway; install that again, or remove the file")


async def store(path: Path, content: bytes) -> bool:
    """A full disk must not stop the values that could still leave."""
    try:
        await asyncio.to_thread(replace_file, path, content)
    except OSError as error:
        log.warning("cannot write %s: %s", path, error)
        return False
    return True


class SessionNumbers:
    def __init__(self, directory: Path) -> None:
        self._path = path = directory / "session.json"
        self.bd_seq, self.starts = 0, 0  # for the next CONNECT; of this output
        self._stored: bytes | None = None
        try:
            fields = json.loads(path.read_bytes())
            check_format(path, fields["format"])
            self.bd_seq, self.starts = (int(fields["bdSeq"]) + 1) % 256, int(fields["starts"]) + 1
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            log.warning("%s is damaged, so bdSeq starts again at 0", path)

    async def reserve(self) -> int:
        """The next bdSeq, stored before it is used."""
        content = json.dumps({"format": FORMAT, "bdSeq": self.bd_seq, "starts": self.starts}).encode()
        if content != self._stored and (await store(self._path, content) or await self._overwrite(content)):
            self._stored = content
        return self.bd_seq

    async def _overwrite(self, content: bytes) -> bool:
        """For a full disk. Else a restart would use a bdSeq twice."""
        try:
            await asyncio.to_thread(overwrite_file, self._path, content.ljust(_FILE_SIZE))
            await asyncio.to_thread(sync_file, self._path)
        except OSError:
            return False
        return True

    def used(self) -> None:
        self.bd_seq = (self.bd_seq + 1) % 256
