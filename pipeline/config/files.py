"""Reads users' files within a limit of size."""

import os
from pathlib import Path

from pipeline.config.report import Report
from pipeline.config.sources import Sources, current_sources

MAX_FILE_BYTES = 128 * 2**20


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """A file that is a part of the config. Raises ValueError with the cause."""
    sources, key = current_sources.get(), _key(path)
    if sources and sources.is_copy and key in sources.packed:
        return sources.content(key)
    content = read_from_disk(path, limit)
    if sources:
        sources.add(key, content)
    return content


def list_directory(path: Path) -> list[Path] | None:
    """A directory that is a part of the config. None if it is no directory."""
    sources, key = current_sources.get(), _key(path)
    if sources and sources.is_copy:
        names = sources.listings.get(key)
    else:
        names = _names_in(path)
        if sources and names is not None:
            sources.listings[key] = names
    return None if names is None else [path / name for name in names]


def are_on_disk(sources: Sources, config: Path) -> bool:
    """Whether compiling `config` now would read just these files."""
    if next(iter(sources.packed), None) != _key(config):
        return False
    try:
        same = (read_from_disk(Path(path), MAX_FILE_BYTES) == sources.content(path) for path in sources.packed)
        return all(same) and all(_names_in(Path(path)) == names for path, names in sources.listings.items())
    except (ValueError, OSError):
        return False


def _names_in(path: Path) -> list[str] | None:
    return sorted(file.name for file in path.iterdir()) if path.is_dir() else None


def _key(path: Path) -> str:
    return os.path.normpath(path.absolute())


def read_from_disk(path: Path, limit: int) -> bytes:
    """Raises ValueError with the cause."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe
            if size <= limit and len(data := file.read(size or limit + 1)) <= limit:
                return data
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    raise ValueError(f"{path} is too large: the limit is {limit // 2**20} MiB")


def decode(data: bytes, report: Report, encoding: str = "utf-8-sig", cure: str = "save it as UTF-8") -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        report.add(line, f"the file is not {error.encoding.upper()} text: {cure}")
        return None
