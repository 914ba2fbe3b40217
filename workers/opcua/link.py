"""The conversation with one OPC UA server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from asyncua import ua

from pipeline.model import status
from pipeline.model.driver import Reading, Scan, StreamingLink, Write
from pipeline.model.tag import Tag
from pipeline.model.types import Slots
from workers.opcua import columns
from workers.opcua.address import split_member, steps_of
from workers.opcua.browsing import OwnNodes
from workers.opcua.discovery import discover, members_of_listed
from workers.opcua.members import Members, ReadScan
from workers.opcua.session import Codes, Fault, Session
from workers.opcua.settings import OpcUaClientSettings
from workers.opcua.source_clock import SourceClock
from workers.opcua.stream import Stream
from workers.opcua.texts import encoding_of
from workers.opcua.unpacking import Unpacker

_OBJECTS = "i=85"


class OpcUaLink(StreamingLink):
    def __init__(self, settings: OpcUaClientSettings) -> None:
        self._session = Session(settings, self)
        self._clock = SourceClock(settings.time == "arrival", lambda message: self._session.log.warning("%s", message))
        self._stream = Stream(self._session, lambda: self.on_gap())
        self._unpacker = Unpacker(self._session, lambda: self.on_tags_changed())
        self._mirrored: set[str] = set()  # the names of those with no type, which may turn out to be structures

    async def open(self) -> None:
        if not (resumed := await self._session.open()):
            self._unpacker.forget()
        self._stream.connected(resumed)

    async def close(self) -> None:
        if await self._session.close():
            self._stream.forget()

    def trace_switched(self) -> None:
        self._session.trace_switched()

    def plan(self, tags: Sequence[Tag]) -> Scan:
        return ReadScan(self._unpacker, tags)

    async def subscribe(self, tags: Sequence[Tag], period: float, push: Callable[[Slots, Reading], None]) -> None:
        members = Members(self._unpacker, tags)
        await self._unpacker.survey(members.structures)  # so that the definitions are older than the values
        dated = self._clock.dating(len(tags), period)
        take = partial(members.take, lambda rows, reading: push(rows, dated(rows, reading)))
        await self._stream.subscribe(members.sources, period, take)

    def heard_at(self) -> float | None:
        return self._stream.emptied_at

    async def discover(self) -> list[Tag]:
        settings = self._session.settings
        return await discover(self._unpacker, settings.mirror or _OBJECTS, settings.mirror_writable)

    async def added_tags(self, present: Sequence[Tag]) -> list[Tag]:
        mirrored = await self.discover() if self._session.settings.mirror else []
        listed = (tag for tag in present if tag.name not in self._mirrored) if self._unpacker.wholes else ()
        members = await members_of_listed(self._unpacker, listed)
        self._mirrored = {tag.name for tag in mirrored if not tag.spec.type}
        return list({tag.name: tag for tag in (*mirrored, *members)}.values())

    async def write(self, writes: Sequence[Write], deadline: float) -> None:
        session = self._session
        await self.keeper.before_write()  # first, since a new session may number its namespaces anew
        for call in self._calls(writes, await self._nodes_of(writes)):
            request = ua.WriteRequest()
            request.Parameters.NodesToWrite = [value for _, value in call]
            if not call[0][0].may_leave(deadline):
                return
            session.check_open()
            for write, _ in call:
                write.status = status.BAD_TIMEOUT
            try:
                codes = [result.value for result in await session.results(request, ua.StatusCode, len(call))]
            except Fault as fault:
                session.narrow("write", fault, len(call))  # for later writes
                codes = [fault.code] * len(call)
            for (write, _), code in zip(call, codes, strict=True):
                # The server has only passed such a write on, so its outcome is unknown.
                write.status = status.BAD_TIMEOUT if code == Codes.GoodCompletesAsynchronously else code

    async def _nodes_of(self, writes: Sequence[Write]) -> dict[str, ua.NodeId | int]:
        """By address: the node to write, or the status of a refusal.

        A member is written only through a node of its own. Writing its whole structure would put back old values of
        the other members.
        """
        nodes: dict[str, ua.NodeId | int] = {}
        own_nodes = OwnNodes(self._session)
        for text in dict.fromkeys(write.tag.address for write in writes):
            path, address = split_member(text)
            if (node := self._session.node_of(address)) is None:
                nodes[text] = status.BAD_NODE_ID_UNKNOWN
                continue
            try:
                own = await own_nodes.find(node, steps_of(path))
                nodes[text] = status.BAD_NOT_WRITABLE if own is None else own
            except Fault as fault:
                nodes[text] = fault.code
        return nodes

    def _calls(
        self, writes: Sequence[Write], nodes: Mapping[str, ua.NodeId | int]
    ) -> Iterator[list[tuple[Write, ua.WriteValue]]]:
        """A server may carry out the writes of one call in any order, so a node is in each call only once."""
        session = self._session
        call: dict[ua.NodeId, tuple[Write, ua.WriteValue]] = {}
        for write in writes:
            if isinstance(node := nodes[write.tag.address], int):
                write.status = node
                continue
            try:
                variant = columns.variant_of(write.code, write.value, encoding_of(write.tag, session.settings.encoding))
            except UnicodeError:
                write.status = status.BAD_OUT_OF_RANGE
                continue
            if node in call or len(call) >= session.limits.write:
                yield list(call.values())
                call = {}
            # An S7-1500, like many servers, refuses a write that has a status or a time.
            call[node] = write, ua.WriteValue(node, ua.AttributeIds.Value, Value=ua.DataValue(variant, None))
        if call:
            yield list(call.values())
