import struct
from io import BytesIO

import numpy as np
import pytest

from pipeline.outputs.database.samples import Samples
from pipeline.outputs.postgres.copy_data import copy_data


def parsed(data):
    file, rows = BytesIO(data[19:]), []
    while (count := struct.unpack(">h", file.read(2))[0]) != -1:
        sizes = (struct.unpack(">i", file.read(4))[0] for _ in range(count))
        tag, time, status, value, text = (None if size < 0 else file.read(size) for size in sizes)
        key = struct.unpack(">iqq", tag + time + status)
        rows.append((*key, value and struct.unpack(">d", value)[0], None if text is None else text.decode()))
    assert not file.read()
    return sorted(rows)


@pytest.mark.parametrize(("with_number", "with_text"), [(1, 0), (0, 1), (0, 0), (0.5, 0.5)])
def test_a_chunk_of_many_parts_has_each_row_once(with_number, with_text):
    random, rows = np.random.default_rng(1), np.arange(12_001)
    has_number = random.random(len(rows)) < with_number
    texts = {row: "ü" * (row % 3) for row in rows[random.random(len(rows)) < with_text].tolist()}
    samples = Samples(rows, (946_684_800 + rows) * 10**9, rows.astype(np.uint32) << 18, rows / 4, has_number, texts)
    data = b"".join(map(bytes, copy_data(samples, rows.astype(np.int32) + 1)))
    assert parsed(data) == [
        (row + 1, row * 10**6, row << 18, row / 4 if has_number[row] else None, texts.get(row)) for row in rows.tolist()
    ]
