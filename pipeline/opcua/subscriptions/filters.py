"""Which samples are changes (OPC 10000-4, 7.22.2). They are compared with the last value that was queued."""

import numpy as np
from numpy.typing import NDArray

from pipeline.model.batch import boxed_rows
from pipeline.model.columns import all_are
from pipeline.model.types import ARRAY, Bits, DataType, Mask, Types, element_type, to_bits
from pipeline.opcua.encoding.packing import DataValues
from pipeline.opcua.subscriptions.items import NEVER_SENT, ON_STATUS, ON_TIMESTAMP, ON_VALUE, Items


def is_numeric(code: int) -> bool:
    return DataType.INT8 <= code & ~ARRAY <= DataType.FLOAT64


def keep_changes(items: Items, values: DataValues) -> DataValues:
    """Drop the samples that their filters stop, and remember the others. An item has at most one sample here."""
    rows = values.where
    changed = _differs(items, values)
    changed |= values.types != items.last_type[rows]
    if not all_are(triggers := items.trigger[rows], ON_VALUE):
        changed &= (triggers != ON_STATUS) | (items.last_type[rows] == NEVER_SENT)
        changed |= (triggers == ON_TIMESTAMP) & (items.deadband[rows] == 0) & (values.time != items.last_time[rows])
    if np.count_nonzero(changed) < len(changed):
        changed |= values.status != items.last_status[rows]
        if len(kept := changed.nonzero()[0]) < len(changed):
            values = values.take(kept)
            rows = values.where
    items.last_type[rows] = values.types
    items.last_bits[rows] = values.bits
    items.last_status[rows] = values.status
    items.last_time[rows] = values.time
    if values.encoded is not None:
        items.put("last_encoded", rows, values.encoded)
    return values


def _differs(items: Items, values: DataValues) -> Mask:
    """Which values differ from the last by more than their deadbands."""
    rows = values.where
    last_bits = items.last_bits[rows]
    changed: Mask = values.bits != last_bits
    if banded := items.any_has("deadband", rows):
        bands = items.deadband[rows]
        changed &= (bands == 0) | _exceeds(values.bits, last_bits, values.types, bands)
    if values.encoded is not None:
        boxed = boxed_rows(values.types).nonzero()[0]
        new, old = values.encoded[boxed], items.last_encoded[values.keys[boxed]]
        changed[boxed] = new != old
        if banded:
            for at in np.flatnonzero(changed[boxed] & (bands[boxed] > 0) & (old != 0)).tolist():
                changed[boxed[at]] = _array_exceeds(new[at], old[at], bands[boxed[at]])
    return changed


def _exceeds(new: Bits, old: Bits, types: Types, bands: NDArray[np.float64] | float) -> Mask:
    """A step to or from NaN exceeds any deadband, and so does a step of what is not a number."""
    floats = (types == DataType.FLOAT32.value) | (types == DataType.FLOAT64.value)
    with np.errstate(all="ignore"):
        steps = np.abs(new.view(np.float64) - old.view(np.float64))
        if not floats.all():
            # Subtracted as integers, since float64 cannot tell large neighbours apart.
            rose = np.where(types == DataType.UINT64.value, new > old, new.view(np.int64) > old.view(np.int64))
            steps = np.where(floats, steps, np.where(rose, new - old, old - new))
            steps[(types < DataType.INT8.value) | (types > DataType.FLOAT64.value)] = np.nan
        within: Mask = steps <= bands
    return ~within


def _array_exceeds(new: bytes, old: bytes, band: float) -> bool:
    """Given encoded Variants. The whole array is reported if any element exceeds the deadband."""
    if not new or new[:5] != old[:5] or not new[0] & ARRAY or not is_numeric(new[0]):
        return True
    kind = element_type(new[0])
    now, before = (to_bits(np.frombuffer(data, kind.dtype.newbyteorder("<"), offset=5)) for data in (new, old))
    return bool(((now != before) & _exceeds(now, before, np.full(len(now), kind, np.uint8), band)).any())
