"""Floats as decimal numbers, a column at a time.

A float64 holds the powers of ten up to 10**22 exactly. So a whole number of up to 15 digits, times or divided by one of
them, is the very float that a parser makes of those digits.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.model.types import Mask

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]

MOST_PLACES = 22
# By places + MOST_PLACES. One of the two is always 1.
_TIMES = np.array([float(10 ** max(places, 0)) for places in range(-MOST_PLACES, MOST_PLACES + 1)])
_OVER = _TIMES[::-1].copy()
_FEW = 4  # numbers, which are quicker one at a time


class Decimals(NamedTuple):
    """Each number is `digits` / 10 ** `places`."""

    digits: Integers
    places: Integers
    exact: Mask  # elsewhere, both are 0


def as_meant(single: float) -> float:
    """A 32-bit float as the number that its writer meant: 0.7, and not 0.699999988."""
    return float(str(np.float32(single)))


def singles_as_meant(singles: NDArray[np.float32] | Floats) -> Floats:
    """`as_meant` for a column of 32-bit floats, widened or not. It leaves only the very large and small to that."""
    if len(singles) <= _FEW:
        return np.array(list(map(as_meant, singles.tolist())), np.float64)
    with np.errstate(all="ignore"):
        meant = singles.astype(np.float64)
        rows = np.flatnonzero(((meant != np.rint(meant)) | (np.abs(meant) > 2**24)) & np.isfinite(meant))
        if not len(rows):
            return meant
        left = meant[rows]
        magnitudes = _magnitudes(left)
        for count in range(6, 10):  # fewer digits are six with zeros at the end
            if not len(rows):
                break
            _, rounded = _round(left, count - 1 - magnitudes)
            meant[rows] = rounded
            wrong = np.flatnonzero((rounded.astype(np.float32) != left) | (np.abs(magnitudes) > MOST_PLACES - 8))
            rows, left, magnitudes = rows[wrong], left[wrong], magnitudes[wrong]
    meant[rows] = [as_meant(single) for single in left.tolist()]
    return meant


def to_decimals(values: Floats) -> Decimals:
    """Of finite numbers. Very large and very small ones are not exact."""
    exact = (values == np.rint(values)) & (np.abs(values) < 1e16)
    digits, places = np.where(exact, values, 0).astype(np.int64), np.zeros(len(values), np.int64)
    if len(rows := np.flatnonzero(~exact)):
        left = values[rows]
        wanted = 8 - _magnitudes(left)
        with np.errstate(all="ignore"):
            short, rounded = _round(left, wanted)
        fits = (rounded == left) & (np.abs(wanted) <= MOST_PLACES)
        at = rows[fits]
        digits[at], places[at], exact[at] = short[fits], wanted[fits], True
        wanted += 8  # 17 digits tell any two floats apart
        fits = ~fits & (wanted >= 0) & (wanted <= MOST_PLACES)
        at = rows[fits]
        digits[at], places[at] = _exact_product(left[fits], _TIMES[wanted[fits] + MOST_PLACES]), wanted[fits]
        exact[at] = True
    return Decimals(digits, places, exact)


def _magnitudes(values: Floats) -> Integers:
    """Just below a power of ten the logarithm may round up, and a digit would be lost; one too many does no harm."""
    magnitudes: Integers = np.floor(np.log10(np.abs(values)) - 1e-12).astype(np.int64)
    return magnitudes


def _round(values: Floats, places: Integers) -> tuple[Floats, Floats]:
    """The digits, and the number that they stand for."""
    index = places + MOST_PLACES
    times, over = _TIMES.take(index, mode="clip"), _OVER.take(index, mode="clip")
    digits = np.rint(values * times / over)
    return digits, digits * over / times


def _exact_product(left: Floats, right: Floats) -> Integers:
    """Rounded to a whole number, for products past 2**53. This is Dekker's way to find what a product loses."""
    product = left * right
    (left_high, left_low), (right_high, right_low) = _halves(left), _halves(right)
    lost = left_high * right_high - product + left_high * right_low + left_low * right_high + left_low * right_low
    whole: Integers = product.astype(np.int64) + np.rint(lost).astype(np.int64)
    return whole


def _halves(values: Floats) -> tuple[Floats, Floats]:
    spread = values * (2**27 + 1)
    high = spread - (spread - values)
    return high, values - high
