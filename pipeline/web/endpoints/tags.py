"""Reading and finding tags."""

from functools import partial

import numpy as np
from pydantic import Field

from pipeline.commands.base import Answer, Arguments, need
from pipeline.commands.refusal import Refusal
from pipeline.commands.tags import audit_denied, build_in_turns, read_tags, tag_commands
from pipeline.formats.plain import iso_time, plain_value
from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.types import Slots, type_name
from pipeline.publisher.hub import Hub
from pipeline.publisher.tag_tree import ROOT, split_name
from pipeline.web import shapes
from pipeline.web.catalog import Catalog
from pipeline.web.routes import Call, Flag, Paged, Route, Text

_WORDS_SCANNED = 8  # of a search. The rest count as one more, spaces and all.


class _Search(Paged):
    match: Text = Field("", description="A pattern for a name or an alias, with `*` and `?`.")
    search: Text = Field("", description="Words that must all be in a name, an alias or a description, in any case.")
    device: Text = Field("", description="Only the tags of this device.")
    bad: Flag = Field(False, description="Only the tags that are Bad.")
    history: Flag = Field(False, description="Only the tags that have history.")


class _Folder(Paged):
    path: Text = Field(ROOT, description="The `path` of a folder. The default is the top.")


class Read(Arguments):
    tags: list[str] = Field(max_length=10_000)


def tag_routes(hub: Hub, catalog: Catalog) -> list[Route]:
    read = tag_commands(hub)["tags.read"]

    async def one(call: Call) -> Answer:
        readable_slot(hub, call.identity, call.name)
        return (await _describe(hub, call, [call.name]))[0]

    async def several(call: Call) -> Answer:
        return await read.run(call.request(), call.body)

    async def search(call: Call) -> Answer:
        query: _Search = call.query
        slots = await catalog.steady(partial(_find, hub, catalog, call.identity, query))
        names = hub.table.names[slots[query.rows]].tolist()
        return {"tags": await _describe(hub, call, names)} | query.position(len(slots))

    async def browse(call: Call) -> Answer:
        query: _Folder = call.query
        folders, tags = await catalog.steady(partial(catalog.folder, call.identity, query.path))
        rows, devices = query.rows, hub.plan.devices
        names = tags[max(rows.start - len(folders), 0) : max(rows.stop - len(folders), 0)]
        described = await _describe(hub, call, list(names))
        return {
            "folders": [{"path": path, "label": split_name(path, devices)[1]} for path in folders[rows]],
            "tags": [tag | {"label": split_name(tag["tag"], devices)[1]} for tag in described],
        } | query.position(len(folders) + len(tags))

    return [
        Route("GET", "/api/tags", "Find tags", search, shapes.TagPage, _Search),
        Route("GET", "/api/tags/{name}", "Read a tag, by its name or an alias", one, shapes.Tag),
        Route("POST", "/api/read", "Read several tags at one moment", several, shapes.Readings, body=Read),
        Route("GET", "/api/tree", "List a folder: its folders, then its tags", browse, shapes.FolderPage, _Folder),
    ]


def readable_slot(hub: Hub, identity: Identity, name: str) -> int:
    """A limited user gets one answer for every name beyond their patterns, so learns nothing of what exists there."""
    if not identity.may(Role.READ, hub.table.own_name(name)):
        audit_denied(hub, identity, "read", [name])
        raise Refusal("denied", f"{identity.name} may not read {name[:200]!r}")
    if name not in hub.table.slot_of:
        raise Refusal("not_found", f"there is no tag {name[:200]!r}")
    return hub.table.slot_of[name]


async def _find(hub: Hub, catalog: Catalog, identity: Identity, query: _Search) -> Slots:
    need(identity, Role.READ)
    found = await catalog.visible(identity)
    if query.match not in ("", "*"):
        found = found & await catalog.matching(query.match)
    for word in query.search.split(maxsplit=_WORDS_SCANNED):
        found = found & await catalog.containing(word)
    if query.history:
        found = found & await catalog.recorded()
    if query.device:
        if query.device not in await catalog.devices(identity):
            raise Refusal("not_found", f"there is no device {query.device[:200]!r}")
        found = found & (hub.table.device == hub.plan.devices[query.device].index)
    return (bad := hub.causes.bad_slots())[found[bad]] if query.bad else np.flatnonzero(found)


async def _describe(hub: Hub, call: Call, names: list[str]) -> list[Answer]:
    table, identity = hub.table, call.identity
    batch = read_tags(hub, identity, names)
    # Taken now, since a reload may come between two turns.
    specs, own_names, descriptions = table.specs[batch.slots], table.names[batch.slots], table.descriptions
    owners, causes = table.device[batch.slots].tolist(), hub.causes.of(batch.slots)
    devices = {device.index: name for name, device in hub.plan.devices.items()}

    def entry(row: int) -> Answer:
        spec, kind, code, when = specs[row], int(batch.types[row]), int(batch.status[row]), int(batch.time[row])
        return {
            "tag": names[row],
            "value": plain_value(batch.value(row), kind),
            "status": code,
            "time": iso_time(when) if when else None,
            "quality": status.name_of(code),
            "cause": causes[row],
            "type": type_name(kind),
            "unit": spec.unit,
            "description": descriptions.get(int(batch.slots[row]), ""),
            "device": devices.get(owners[row]),
            "writable": spec.writable and identity.may(Role.WRITE, own_names[row]),
            "min": spec.min,
            "max": spec.max,
            "history": spec.history,
        }

    return await build_in_turns(call.connection.share, batch, lambda rows: list(map(entry, range(len(batch))[rows])))
