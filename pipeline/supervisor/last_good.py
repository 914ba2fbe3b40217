"""The copy of its last good config that a service falls back on: a zip file, from which a user can also mend a config.

Only the gateway's user can read it, since a config may hold a password. Secrets that it refers to are not copied.
"""

import hashlib
import io
import json
import zipfile
import zlib
from pathlib import Path

from pipeline.config.sources import Sources
from pipeline.config.state_dirs import service_dir
from pipeline.runtime.state_files import replace_file, sync_directory

LAST_GOOD_FILE, REFUSAL_FILE = "last-good-config.zip", "refused-reload.json"
FORMAT = 1
_CONTENTS = "contents.json"


class LastGood:
    def __init__(self, config: Path) -> None:
        self._config = config.absolute()
        self.path = service_dir(config) / LAST_GOOD_FILE
        self._refusal = self.path.with_name(REFUSAL_FILE)

    def read(self) -> Sources | None:
        """None if this config has no copy that can be read."""
        copy = unzipped(self.path)
        return copy[1] if copy and copy[0] == str(self._config) else None

    def keep(self, sources: Sources) -> None:
        """Raises OSError."""
        if sources != self.read():
            replace_file(self.path, zipped(sources, str(self._config)))
        if self._refusal.exists():
            self._refusal.unlink()
            sync_directory(self.path.parent)

    def note_refusal(self, sources: Sources, reasons: list[str]) -> None:
        """So that the next start does not do what a reload has refused. Raises OSError."""
        refusal = {"format": FORMAT, "digest": _digest(sources), "reasons": reasons}
        replace_file(self._refusal, json.dumps(refusal).encode())

    def refusal_of(self, sources: Sources) -> list[str] | None:
        """Why a reload refused these files. Empty if it refused others, and None if no refusal stands."""
        try:
            refusal = json.loads(self._refusal.read_bytes())
            return list(refusal["reasons"]) if refusal["digest"] == _digest(sources) else []
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError):
            return []


def zipped(sources: Sources, config: str = "") -> bytes:
    contents = {"format": FORMAT, "config": config, "listings": sources.listings, "files": list(sources.packed)}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(_CONTENTS), json.dumps(contents))
        for path in sources.packed:
            member = zipfile.ZipInfo(path.lstrip("/"))  # undated, since zip cannot hold a clock before 1980
            archive.writestr(member, sources.content(path), zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()


def unzipped(file: Path | io.BytesIO) -> tuple[str, Sources] | None:
    """What `zipped` was given; None if it cannot be read."""
    try:
        with zipfile.ZipFile(file) as archive:
            contents = json.loads(archive.read(_CONTENTS))
            if contents["format"] != FORMAT:
                return None
            sources = Sources(contents["listings"], is_copy=True)
            for path in contents["files"]:
                sources.add(path, archive.read(path.lstrip("/")))
            return contents["config"], sources
    except (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def _digest(sources: Sources) -> str:
    return hashlib.sha256(b"".join(map(sources.content, sorted(sources.packed)))).hexdigest()
