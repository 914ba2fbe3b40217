"""The commands that read and write tags."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import itemgetter
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field
from pydantic_core import from_json
from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12

from pipeline.commands.base import Answer, Arguments, Command, Request, holding, need
from pipeline.commands.refusal import Refusal
from pipeline.commands.values import TURN_BYTES, built_sizes, from_plain, is_small
from pipeline.formats.pieces import cut
from pipeline.formats.plain import iso_time, json_texts
from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.batch import Batch
from pipeline.model.types import Slots
from pipeline.mqtt.topics import subject_by_name
from pipeline.publisher.budget import Share
from pipeline.publisher.hub import Hub
from pipeline.publisher.writes import MAX_WRITES
from pipeline.runtime.turns import Turn


def _pairs(value: object) -> object:
    if not isinstance(value, dict | list):
        raise ValueError("must be a map from tags to values")
    return [{"tag": tag, "value": item} for tag, item in value.items()] if isinstance(value, dict) else value


class _Written(TypedDict):
    """Not a model: ten thousand of those would bring on a full pass of the collector."""

    tag: str
    value: Any


class Writes(Arguments):
    values: Annotated[list[_Written], BeforeValidator(_pairs), Field(min_length=1, max_length=MAX_WRITES)]


class Tags(Arguments):
    tags: Annotated[
        list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), Field(max_length=10_000)
    ]


def tag_commands(hub: Hub) -> dict[str, Command]:
    for model in (Tags, Writes):
        model.model_rebuild()  # now, since it takes longer than a call does
    return {
        "tags.read": Command("reads", Tags, partial(_read, hub)),
        "tags.write": Command("writes", Writes, partial(_write, hub, asyncio.Lock()), changes=True),
    }


def audit_denied(hub: Hub, identity: Identity, action: str, names: Iterable[str]) -> None:
    """A name that is no tag's is a typo, and is left out."""
    if tags := [hub.table.own_name(name) for name in names if name in hub.table.slot_of]:
        hub.denials.note(action, identity.name, identity.via, "BadUserAccessDenied", len(tags), tags)


def visible_slots(hub: Hub, identity: Identity, action: str, names: list[str]) -> Slots:
    """-1 for a name that is no tag's, or whose tag is beyond the user's rights."""
    need(identity, Role.READ)
    slots = np.fromiter(map(hub.table.slot_of.get, names, repeat(-1)), np.intp, len(names))
    if identity.patterns:
        own_names = hub.table.names
        hidden = [slot >= 0 and not identity.may(Role.READ, own_names[slot]) for slot in slots.tolist()]
        if any(hidden):
            audit_denied(hub, identity, action, compress(names, hidden))
            slots[hidden] = -1
    return slots


def read_tags(hub: Hub, identity: Identity, names: list[str]) -> Batch:
    """A row for each name. A tag that is beyond the user's rights is unknown."""
    table, slots = hub.table, visible_slots(hub, identity, "read", names)
    if np.count_nonzero(known := slots >= 0) == len(known):
        return table.read(slots)
    found, batch = (
        table.read(slots[known]),
        Batch.null(slots, np.zeros(len(slots), np.uint8), status.BAD_NODE_ID_UNKNOWN),
    )
    batch.types[known], batch.bits[known], batch.boxed = found.types, found.bits, found.boxed
    batch.status[known], batch.time[known] = found.status, found.time
    return batch


async def build_in_turns(share: Share, batch: Batch, convert: Callable[[slice], list[Any]]) -> list[Any]:
    """The entries of a reply. One that the client's share cannot hold is refused before any of it is built."""
    if is_small(batch):
        return convert(slice(None))
    sizes, entries, turn = built_sizes(batch), [], Turn()
    with holding(share, int(sizes.sum())):
        for rows in cut(sizes, TURN_BYTES):
            entries += convert(rows)
            await turn.give_way()
    return entries


def _keep_to_subject(hub: Hub, request: Request, names: list[str]) -> None:
    """So that a broker's rule for one device's topic does not open the others."""
    for name in names if request.subject else ():
        if subject_by_name(hub.plan.aliases.get(name, name), hub.plan.devices) != request.subject:
            raise Refusal("denied", f"{name[:200]!r} is not a tag of {request.subject}, which is the subject")


async def _read(hub: Hub, request: Request, arguments: Tags) -> Answer:
    _keep_to_subject(hub, request, arguments.tags)
    batch = read_tags(hub, request.identity, arguments.tags)

    def entries(rows: slice) -> list[Any]:
        part = batch.take(rows)
        values = from_json(b"[%b]" % b",".join(json_texts(part)[0]))
        columns = zip(arguments.tags[rows], values, part.status.tolist(), part.time.tolist(), strict=True)
        return [{"tag": tag, "value": it, "status": code, "time": iso_time(when)} for tag, it, code, when in columns]

    return {"values": await build_in_turns(request.share, batch, entries)}


async def _write(hub: Hub, turn: asyncio.Lock, request: Request, arguments: Writes) -> Answer:
    async def send(items: Sequence[_Written]) -> list[int]:
        table, writes = hub.table, []
        for item in items:
            name, value = item["tag"], item["value"]
            if isinstance(value, (str, list)) and (slot := table.slot_of.get(name)) is not None:
                value = from_plain(value, int(table.types[slot]))
            writes.append((name, value))
        return await hub.writes.write(request.identity, writes, request.origin)

    names = [item["tag"] for item in arguments.values]
    _keep_to_subject(hub, request, names)
    codes = await hub.writes.in_pieces(turn, arguments.values, itemgetter("tag"), send)
    results = zip(names, codes, strict=True)
    return {"results": [{"tag": name, "status": code, "name": status.name_of(code)} for name, code in results]}
