"""The publisher's asyncua has the same ids as the whole library, and lacks only what it never runs."""

import subprocess
import sys
from pathlib import Path

import pytest
from asyncua import ua
from asyncua.ua import object_ids

from pipeline.publisher.lean_asyncua import IdNames, Ids


def test_the_packed_ids_are_those_of_asyncua():
    names = IdNames(Path(object_ids.__file__).read_text())
    assert dict(names) == ua.ObjectIdNames
    ids, stock = Ids(names), {name: number for name, number in vars(ua.ObjectIds).items() if name[0] != "_"}
    assert {name: getattr(ids, name) for name in stock} == stock
    assert not any(hasattr(ids, name) for name in ("", "Boolea", "Boolean_", "zzz"))
    assert not any(key in names for key in (-1, 42, 2**32, "Boolean", None))


@pytest.mark.parametrize(("first", "expected"), [("", "left out"), ("import asyncua", "made")])
def test_a_part_that_is_left_out_says_so_and_can_still_be_imported(first, expected):
    script = f"""
{first}
from pipeline.publisher.lean_asyncua import import_asyncua
import_asyncua()
import asyncua
try:
    asyncua.Client("opc.tcp://127.0.0.1")
    print("made")
except RuntimeError as error:
    print(error)
import anyio
from asyncua.client.client import Client
assert anyio.__file__ and Client("opc.tcp://127.0.0.1").server_url.hostname == "127.0.0.1"
"""
    assert expected in subprocess.check_output([sys.executable, "-c", script], text=True)
