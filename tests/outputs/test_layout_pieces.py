"""A reload encodes and selects only what it touches, and must give the layout that a start would."""

import random
import zlib

import msgpack
import numpy as np
import pytest

from pipeline.model.records import TagList
from pipeline.model.tag import TagSpec
from pipeline.model.types import DataType
from pipeline.outputs.spool import layouts
from pipeline.outputs.spool.layouts import Layout, Selection

SPECS = [TagSpec(DataType.INT16), TagSpec(DataType.BOOL, history=True)]
SELECTIONS = {"a": Selection(("d.*1", "hall/*"), ("d.t2*",), ()), "b": Selection(("d.t7",), (), ("*3",))}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(layouts, "_PIECE", 4)


def layout_of(rows):
    names, specs = (np.fromiter((row[at] for row in rows), object) for at in (0, 1))
    descriptions = {slot: f"about {name}" for slot, name in enumerate(names) if "5" in name}
    aliases = {f"hall/{name}": slot for slot, name in enumerate(names) if name.endswith(("0", "4"))}
    types = np.array([spec.type for spec in specs], np.uint8)
    return Layout(TagList(names, np.full(len(rows), "d", object), types, specs, descriptions, aliases), SELECTIONS)


def plain(layout):
    columns = {key: list(value) if isinstance(value, np.ndarray) else value for key, value in vars(layout.tags).items()}
    return columns, layout.selections


def test_random_reloads():
    rng, rows = random.Random(1), []
    old = layout_of(rows)
    pieces, reused = old.pieces(), 0
    for _ in range(200):
        rows += [("", SPECS[0])] * (rng.random() < 0.2)
        touched = np.array(rng.sample(range(len(rows)), min(len(rows), 2)), np.intp)
        for slot in touched:
            name = f"d.t{rng.randrange(40)}"
            rows[slot] = "" if name in dict(rows) else name, rng.choice(SPECS)
        new = layout_of(rows)
        before, pieces = pieces, new.pieces(pieces, touched)
        reused += sum(one is other for one, other in zip(before, pieces, strict=False))
        assert pieces == new.pieces()
        assert plain(Layout.decode(b"".join(pieces))) == plain(new)
        assert new.wanted_after(old.wanted, touched).tolist() == new.wanted.tolist()
        was = {name: slot for slot, name in enumerate(old.tags.names) if name}
        assert new.slots_in(old).tolist() == [was.get(name, -1) for name, _ in rows]
        old = new
    assert reused > 200


def test_a_layout_in_one_piece_is_read():
    layout = layout_of([("d.t5", SPECS[0]), ("d.t0", SPECS[1])])
    first, last = (msgpack.unpackb(zlib.decompress(piece), strict_map_key=False) for piece in layout.pieces())
    assert plain(Layout.decode(zlib.compress(msgpack.packb(last | first)))) == plain(layout)


def test_a_layout_that_is_cut_anywhere_is_refused():
    layout = layout_of([(f"d.t{number}", SPECS[0]) for number in range(9)])
    encoded = layout.encode()
    for size in range(len(encoded)):
        with pytest.raises(zlib.error):
            Layout.decode(encoded[:size])
    assert plain(Layout.decode(encoded)) == plain(layout)
