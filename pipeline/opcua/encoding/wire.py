"""The binary encoding of the requests that name thousands of nodes, without a dataclass for each."""

import struct
import time
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np
from asyncua import ua
from asyncua.ua.ua_binary import nodeid_to_binary

from pipeline.opcua.asyncua_adapter.decoding import STRING_FORM, STRING_ID, BoundedBuffer
from pipeline.opcua.limits import check_count
from pipeline.runtime.turns import Steps

T = TypeVar("T")

Node: TypeAlias = str | ua.NodeId  # a string id in the tags' namespace is just its text

TAG_NAMESPACE = 2
INT32 = struct.Struct("<i")
STATUS_AND_COUNT = struct.Struct("<Ii")
EMPTY = INT32.pack(0)
NULL = INT32.pack(-1)
TICKS_AT_1970 = 116_444_736_000_000_000  # a DateTime counts 100 ns from 1601

_STEP = 1000
_NODE_BYTES = 80
_LONG_RUN, _RUN_BYTES = 50, 2**17
_NAME_HEAD = STRING_ID.pack(STRING_FORM, TAG_NAMESPACE, 0)[: -INT32.size]


def ticks_now() -> int:
    return time.time_ns() // 100 + TICKS_AT_1970


def pack_text(text: str) -> bytes:
    data = text.encode("utf-8", "replace")
    return INT32.pack(len(data)) + data


def pack_string_id(text: str, namespace: int = TAG_NAMESPACE) -> bytes:
    data = text.encode("utf-8", "replace")
    return STRING_ID.pack(STRING_FORM, namespace, len(data)) + data


def pack_node(node: Node) -> bytes:
    return pack_string_id(node) if isinstance(node, str) else bytes(nodeid_to_binary(node))


def as_node(node_id: ua.NodeId) -> Node:
    is_name = node_id.NamespaceIndex == TAG_NAMESPACE and isinstance(node_id.Identifier, str)
    return str(node_id.Identifier) if is_name else node_id


def name_of(node: Node) -> str:
    return node if isinstance(node, str) else node.to_string()


def read_count(reader: BoundedBuffer, limit: int) -> int:
    count: int = INT32.unpack(reader.read(4))[0]
    check_count(count, limit)
    return count


def scan_nodes(
    data: bytes,
    reader: BoundedBuffer,
    limit: int,
    read_rest: Callable[[BoundedBuffer], T],
    hold: Callable[[int], None],
    rest_size: int = 400,
) -> Steps[tuple[list[Node], list[T]]]:
    """An array of structures that begin with a NodeId. What follows the id is decoded only where it changes.

    `hold` is told of the memory that the results take, where each different rest takes `rest_size`.
    """
    count = read_count(reader, limit)
    nodes: list[Node] = []
    rests: list[T] = []
    known: dict[bytes, T] = {}
    rest_bytes, position, last = b"", reader.cur_pos, len(data) - STRING_ID.size
    unpack, repeats = STRING_ID.unpack_from, data.startswith
    for start in range(0, count, _STEP):
        began, kinds = position, len(known)
        for end in (start + 1, min(start + _STEP, count)):  # the first node shows what the others may be like
            if end - len(nodes) > _LONG_RUN:
                names, position = _names_alike(data, position, rest_bytes, end - len(nodes))
                nodes += names
                rests += rests[-1:] * len(names)
            for _ in range(end - len(nodes)):
                form, namespace, size = unpack(data, position) if position <= last else (0, 0, 0)
                if form == STRING_FORM and namespace == TAG_NAMESPACE and size >= 0:
                    position += 7 + size
                    nodes.append(data[position - size : position].decode("utf-8", "surrogateescape"))
                else:
                    reader.seek(position)
                    nodes.append(as_node(reader.node_id()))
                    position = reader.cur_pos
                if not (rest_bytes and repeats(rest_bytes, position)):
                    reader.seek(position)
                    rest = read_rest(reader)
                    rest_bytes = data[position : reader.cur_pos]
                    rest = known.setdefault(rest_bytes, rest)
                position += len(rest_bytes)
                rests.append(rest)
        hold(position - began + _NODE_BYTES * (len(nodes) - start) + rest_size * (len(known) - kinds))
        yield
    if position > len(data):
        raise ua.UaStatusCodeError(ua.StatusCodes.BadDecodingError)
    return nodes, rests


def _names_alike(data: bytes, position: int, rest: bytes, most: int) -> tuple[list[str], int]:
    """The names that `rest` follows, as it does the node before them, and where they end. There may be more."""
    between, start = rest + _NAME_HEAD, position - len(rest)
    if not data.startswith(between, start):
        return [], position
    # A name may hold the same bytes, so a piece counts only while each has the length that it states.
    # Latin-1 has a character for each byte, and leaves nothing to decode in a name that is ASCII.
    pieces = data[start : start + _RUN_BYTES].decode("latin-1").split(between.decode("latin-1"), most + 1)[1:-1]
    sizes = np.fromiter(map(len, pieces), np.intp, len(pieces))
    ends = position + (sizes + len(between)).cumsum()
    lengths = np.ndarray(len(data) - INT32.size + 1, "<i4", data, strides=(1,))  # one at every byte
    right = (sizes >= INT32.size) & (lengths[ends - sizes - len(rest)] == sizes - INT32.size)
    count = len(pieces) if right.all() else int(right.argmin())
    names = [piece[4:] for piece in pieces[:count]]
    if not "".join(names).isascii():
        names = [name.encode("latin-1").decode("utf-8", "surrogateescape") for name in names]
    return names, int(ends[count - 1]) if count else position
