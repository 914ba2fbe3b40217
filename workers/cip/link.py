"""The conversation with one Logix controller."""

import asyncio
from collections.abc import Sequence
from itertools import islice

from pipeline.model import status
from pipeline.model.access import matcher
from pipeline.model.coerce import Refused
from pipeline.model.driver import Link, Scan, Write
from pipeline.model.tag import Tag
from workers.cip import messages
from workers.cip.catalog import Catalog
from workers.cip.encapsulation import SEQUENCE
from workers.cip.places import Unlisted, Unresolved
from workers.cip.scan import CipScan
from workers.cip.session import Session
from workers.cip.settings import CipSettings
from workers.cip.writes import Change, changes_for
from workers.engine import mirror


class CipLink(Link):
    def __init__(self, settings: CipSettings) -> None:
        self._settings = settings
        self._session = Session(settings, self)

    async def open(self) -> None:
        await self._session.open()

    async def close(self) -> None:
        await self._session.close()

    async def send_probe(self) -> bool:
        if self._settings.mirror:  # a pass ends by looking for a download, also while no tag matches
            await self.plan([]).read()
        else:
            await self._session.read(messages.ASK_IDENTITY)
        return True

    def plan(self, tags: Sequence[Tag]) -> Scan:
        return CipScan(tags, self._session)

    async def discover(self) -> list[Tag]:
        patterns = self._settings.mirror or ["*"]
        # A pattern that names a program, a structure or an array takes all that is in it.
        wanted = matcher(*(pattern.strip().lower() + rest for pattern in patterns for rest in ("", ".*", "[*")))
        listing = self._session.catalog.listing(self._settings.mirror_writable)
        matches = islice((tag for tag in listing if wanted(tag.name.lower())), mirror.MAX_LISTED + 1)
        tags = await asyncio.to_thread(lambda: list(matches))
        mirror.check_size(len(tags))
        if self._settings.mirror and not tags:
            self._session.log.warning("no tag of the controller matches `mirror`; `ringway browse` lists them")
        return tags

    async def write(self, writes: Sequence[Write], deadline: float) -> None:
        session = self._session
        changes = await self._changes(catalog := session.catalog, writes)
        if bits := [change.write.tag for change in changes if change.request[0] == messages.MODIFY]:
            await self.plan(bits).read()  # a bit write names no type, so first see that the program is the same
            if session.catalog is not catalog:
                changes = await self._changes(catalog := session.catalog, writes)
        failed: set[int] = set()
        for planned in messages.fill_packets(
            changes, lambda change: (len(change.request), 8), catalog.room, session.packing.shared
        ):
            if not (packet := [change for change in planned if id(change.write) not in failed]):
                continue
            await self.keeper.before_write()
            if not packet[0].write.may_leave(deadline) or (bits and not _same_bits(catalog, session.catalog, packet)):
                return
            pending = session.send(messages.pack([change.request for change in packet]), repeatable=False)
            for change in packet:
                change.write.status = status.BAD_TIMEOUT
            if messages.refuses_packing(raw := (await pending)[SEQUENCE.stop :]):
                session.stop_packing()  # for later writes
                codes = [status.BAD_NOT_SUPPORTED] * len(packet)
            else:
                parts = zip(packet, messages.unpack(raw, len(packet)), strict=True)
                replies = [messages.parse_reply(part, change.request[0]) for change, part in parts]
                codes = [reply.status(denied=status.BAD_NOT_WRITABLE) for reply in replies]
            for change, code in zip(packet, codes, strict=True):
                if code:
                    failed.add(id(change.write))
                change.write.answered(code, change.last and id(change.write) not in failed)

    async def _changes(self, catalog: Catalog, writes: Sequence[Write]) -> list[Change]:
        changes: list[Change] = []
        for write in writes:
            try:
                try:
                    changes += changes_for(catalog, write)
                except Unlisted:
                    async for _ in self._session.ask_after(catalog, [write.tag]):
                        pass
                    changes += changes_for(catalog, write)
                write.status = status.BAD_REQUEST_TIMEOUT
            except (Unresolved, Refused) as refusal:
                write.status = refusal.status
        return changes


def _same_bits(planned_for: Catalog, catalog: Catalog, packet: list[Change]) -> bool:
    """Whether the bit writes still mean the same, if the connection has been made anew since they were planned."""
    if catalog is planned_for or catalog.is_like(planned_for):
        return True
    try:
        return all(
            change.request in [each.request for each in changes_for(catalog, change.write)]
            for change in packet
            if change.request[0] == messages.MODIFY
        )
    except (Unresolved, Refused):
        return False
