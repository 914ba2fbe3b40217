"""Changes as a database holds them: a number, a text, both or neither.

| Value                   | Number             | Text        |
|-------------------------|--------------------|-------------|
| a number, or a bool     | itself, or 0 and 1 |             |
| an integer past 2**53   | rounded            | its digits  |
| a datetime              | seconds since 1970 | ISO 8601    |
| a string, or an array   |                    | it, or JSON |
| Bad                     |                    |             |
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipeline.formats.decimals import Floats, singles_as_meant
from pipeline.formats.plain import plain_value
from pipeline.model.batch import Batch
from pipeline.model.output import Chunk
from pipeline.model.records import Values
from pipeline.model.status import BAD
from pipeline.model.types import DataType, Mask, Slots, Statuses, Times, Value, scalar_of, to_floats


@dataclass(frozen=True, slots=True)
class Samples:
    slots: Slots  # one may appear many times
    time: Times
    status: Statuses
    number: Floats
    has_number: Mask
    texts: dict[int, str]  # by row

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: slice) -> Self:
        start, stop, _ = rows.indices(len(self))
        texts = {row - start: text for row, text in self.texts.items() if start <= row < stop}
        columns = self.slots[rows], self.time[rows], self.status[rows], self.number[rows], self.has_number[rows]
        return type(self)(*columns, texts)


def samples_of(chunk: Chunk) -> Samples | None:
    batches = [record.batch for record in chunk.records if isinstance(record, Values)]
    if not batches:
        return None
    whole = Batch.join(batches)  # its columns alone, which are not ours to change
    slots, bits, status, time = whole.slots, whole.bits, whole.status, np.ascontiguousarray(whole.time)
    types = whole.types * (status < BAD)
    if (singles := types == DataType.FLOAT32.value).all():
        number = singles_as_meant(bits.view(np.float64))
    else:
        number = to_floats(bits, types).copy()
        number[singles] = singles_as_meant(number[singles])
    has_number = (types > 0) & (types < DataType.STRING.value)
    texts: dict[int, str] = {}
    if not (singles | (types == DataType.FLOAT64.value)).all():
        dates = types == DataType.DATETIME.value
        rounded = ((types == DataType.INT64.value) | (types == DataType.UINT64.value)) & (np.abs(number) >= 2**53)
        for row in np.flatnonzero(dates | rounded).tolist():
            texts[row] = value_text(scalar_of(bits[row], DataType(types[row])), int(types[row]))
        number[dates] = bits[dates].view(np.int64) // 1000 / 1e6
        has_number |= dates
        start = 0
        for batch in batches:
            if batch.boxed:
                for row in np.flatnonzero(~has_number[start : start + len(batch)]).tolist():
                    if (value := batch.value(row)) is not None:
                        texts[start + row] = value_text(value, int(batch.types[row]))
            start += len(batch)
    return Samples(slots, time, status, number, has_number, texts)


def value_text(value: Value, code: int) -> str:
    plain = plain_value(value, code)
    if isinstance(plain, list):
        return json.dumps(_without_nul(plain), ensure_ascii=False, separators=(",", ":"))
    return str(int(plain) if isinstance(plain, bool) else plain)


def storable(text: str) -> str:
    """Databases take neither NUL nor half of a surrogate pair. Both stay visible."""
    return text.replace("\0", "␀").encode(errors="backslashreplace").decode()


def _without_nul(elements: Sequence[object]) -> list[object]:
    return [storable(element) if isinstance(element, str) else element for element in elements]
