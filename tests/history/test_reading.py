"""Reads of many blocks and many tags."""

import zlib
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from pipeline.formats.plain import iso_time
from pipeline.formats.samples import Samples
from pipeline.history.chunk import now
from pipeline.history.reader import reading
from pipeline.history.writer import Writer
from pipeline.model.batch import Batch
from pipeline.model.status import BAD_NO_COMMUNICATION
from pipeline.model.types import DataType, to_bits
from pipeline.publisher import history_csv
from pipeline.publisher.history_access import EARLIEST, LATEST
from tests.support.history import integers, kept, write

NAMES, WRITES, START = [f"t{n}" for n in range(8)], 40, now() - 10**9


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Each tag lags its neighbour, so the blocks overlap in time. A value is its own time."""
    path, tags, slots = tmp_path_factory.mktemp("reading") / "history.sqlite", kept(*NAMES), np.arange(len(NAMES))
    with closing(Writer(path)) as writer:
        for step in range(WRITES):
            times = START + 10 * step - 7 * slots
            write(writer, tags, [integers(slots, times, times)])
    return path


@pytest.mark.parametrize("reverse", [False, True])
def test_any_range_gives_each_value_once_and_in_order(path, reverse):
    with reading(path) as reader:
        for slot, low, length in np.random.default_rng(1).integers(0, [len(NAMES), 400, 400], (100, 3)).tolist():
            low += START - 50
            expected = [time for step in range(WRITES) if low <= (time := START + 10 * step - 7 * slot) <= low + length]
            found = Samples.join(list(reader.values(NAMES[slot], low, low + length, reverse)))
            assert found.time.tolist() == found.rows["bits"].tolist() == sorted(expected, reverse=reverse)


@pytest.mark.parametrize(("room", "passes"), [(2**20, 2), (0, len(NAMES))])
def test_tags_share_the_blocks_that_were_opened(path, monkeypatch, room, passes):
    monkeypatch.setattr("pipeline.history.reader._KEPT_BYTES", room)
    with reading(path) as reader, mock.patch("zlib.decompress", wraps=zlib.decompress) as opened:
        for name in NAMES:
            assert sum(map(len, reader.values(name, EARLIEST, LATEST))) == WRITES
    assert opened.call_count == passes * WRITES


@pytest.mark.parametrize(
    ("kind", "values", "cells"),
    [
        (DataType.BOOL, [True, False], ["true", "false"]),
        (DataType.FLOAT32, [0.7, -np.inf, np.nan, 1e30], ["0.7", "-Infinity", "NaN", "1e+30"]),
        (DataType.FLOAT64, [0.1, 2.0], ["0.1", "2.0"]),
        (DataType.INT16, [-5, 1], ["-5", "1"]),
        (DataType.UINT64, [2**64 - 1, 0], [str(2**64 - 1), "0"]),
        (DataType.DATETIME, [1500], ["1970-01-01T00:00:00.000001Z"]),
    ],
)
def test_a_long_export_prints_each_type(tmp_path, kind, values, cells):
    count = 50 * len(values) + 1
    batch = Batch.null(np.zeros(count, np.intp), np.full(count, kind, np.uint8), 0, 0)
    batch.time[:], batch.status[-1] = (START + np.arange(count)) * 1000, BAD_NO_COMMUNICATION
    batch.bits[:-1] = to_bits(np.array(50 * values, kind.dtype))
    with closing(Writer(tmp_path / "history.sqlite")) as writer:
        write(writer, kept("t"), [batch])
    with reading(tmp_path / "history.sqlite") as reader:
        lines = "".join(history_csv.one_tag(reader, "t", EARLIEST, LATEST)).splitlines()[1:]
    ends = [*(f"{cell},Good" for cell in 50 * cells), ",BadNoCommunication"]
    assert lines == [f"{iso_time(time)},{end}" for time, end in zip(batch.time.tolist(), ends, strict=True)]
