"""Small files in the state directory that both the gateway and commands write."""

import os
import tempfile
from pathlib import Path

LOGINS_FILE = "page-logins.json"


def make_directory(path: Path, mode: int = 0o700) -> None:
    if not path.is_dir():
        make_directory(path.parent, mode)
        path.mkdir(mode, exist_ok=True)
        _give_to_owner(path)
        sync_directory(path.parent)  # or a power cut could take it away, with the synced files in it


def replace_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    """After a power cut the file has its old content or its new one."""
    make_directory(path.parent)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        draft = Path(file.name)
        try:
            file.write(content)
            file.flush()
            draft.chmod(mode)
            _give_to_owner(draft)
            os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    sync_directory(path.parent)


def overwrite_file(path: Path, content: bytes) -> None:
    """In place, which needs no room on a full disk. It outlasts a kill at once, and a power cut after `sync_file`.

    The file must exist. What it holds past the end of `content` stays.
    """
    with path.open("r+b", buffering=0) as file:
        file.write(content)


def sync_file(path: Path) -> None:
    with path.open("r+b", buffering=0) as file:
        os.fdatasync(file.fileno())


def sync_directory(path: Path) -> None:
    directory = os.open(path, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def _give_to_owner(path: Path) -> None:
    """What a command makes under sudo must stay readable by the gateway's own user."""
    if os.geteuid() == 0:
        parent = path.parent.stat()
        os.chown(path, parent.st_uid, parent.st_gid, follow_symlinks=False)
