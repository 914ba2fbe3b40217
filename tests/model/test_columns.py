import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.model.columns import all_are, as_range, condensed, repeated


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 257, 257, 257]), max_size=6), st.sampled_from(["u2", "u4", "i8"]), st.booleans())
def test_only_a_column_of_one_value_is_condensed(rows, dtype, strided):
    column = np.repeat(np.array(rows, dtype), 2)[::2] if strided else np.array(rows, dtype)
    if len(set(rows)) == 1:
        assert condensed(column) == rows[0] and type(condensed(column)) is int
    else:
        assert condensed(column) is column
    assert all_are(column, 257) == (set(rows) == {257})


def test_a_repeated_column_cannot_be_written():
    column = repeated(np.array([7]), 3)
    assert column.tolist() == [7, 7, 7] and condensed(column) == 7
    with pytest.raises(ValueError, match="read-only"):
        column[0] = 1


def test_only_consecutive_slots_become_a_slice():
    slots = np.arange(5, 505)
    assert as_range(slots) == slice(5, 505)
    swapped, twice = slots.copy(), slots.copy()
    swapped[[7, 8]], twice[7] = slots[[8, 7]], slots[8]
    for other in swapped, twice, slots[::-1], np.delete(slots, 9):
        assert as_range(other) is other
