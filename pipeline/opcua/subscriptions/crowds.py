"""Cuts work on very many items into pieces, with the sessions that cause the least of it first.

Plain values are handled as columns. What takes time is each subscription, and each item that is handled alone.
"""

from collections.abc import Mapping

import numpy as np

from pipeline.formats.pieces import cut
from pipeline.model.types import ARRAY, Slots
from pipeline.opcua.subscriptions.items import Items
from pipeline.opcua.subscriptions.memory import Queues

# Rough microseconds of work.
_SUBSCRIPTION, _INDEX_RANGE, _ARRAY_DEADBAND = 40, 4, 25
_BYTES_COPIED, _BYTES_COMPARED = 4000, 400  # in one of them
_PIECE = 2000
FEW_SUBSCRIPTIONS = 128


def pieces(items: Items, rows: Slots, queues: Mapping[int, Queues]) -> list[Slots]:
    """Places in `rows`. There are none if all can be done in one go."""
    if len(queues) <= FEW_SUBSCRIPTIONS and not (items.any_has("ranged", rows) or items.any_has("deadband", rows)):
        return []
    ranged, sizes = items.ranged[rows], items.cost[rows]
    banded = (items.deadband[rows] > 0) & (items.last_type[rows] & ARRAY > 0)
    if len(queues) <= FEW_SUBSCRIPTIONS and not (ranged.any() or banded.any()):
        return []
    work = ranged * (_INDEX_RANGE + sizes // _BYTES_COPIED) + banded * (_ARRAY_DEADBAND + sizes // _BYTES_COMPARED)
    owners = items.owner[rows]
    present = np.flatnonzero(np.bincount(owners))
    if len(present) <= FEW_SUBSCRIPTIONS and work.sum() <= _PIECE:
        return []
    sessions = np.unique([id(queues[owner].memory) for owner in present.tolist()], return_inverse=True)[1]
    by_session = np.bincount(sessions, np.bincount(owners, work)[present] + _SUBSCRIPTION)
    ranks = np.zeros(present[-1] + 1, np.uint16)
    ranks[present[np.argsort(by_session[sessions], kind="stable")]] = np.arange(len(present))
    order = np.argsort(ranks[owners], kind="stable")
    firsts = np.diff(owners[order], prepend=0) != 0
    return [order[part] for part in cut(work[order] + _SUBSCRIPTION * firsts, _PIECE)]
