"""The View services: Browse, BrowseNext and RegisterNodes."""

import struct
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from asyncua import ua
from asyncua.ua.ua_binary import Primitives

from pipeline.opcua import limits
from pipeline.opcua.address_space.references import ReferenceFilter, References
from pipeline.opcua.address_space.space import Space
from pipeline.opcua.asyncua_adapter.decoding import BoundedBuffer
from pipeline.opcua.encoding.wire import EMPTY, INT32, STATUS_AND_COUNT, read_count, scan_nodes
from pipeline.opcua.services.continuations import POINT_SIZE, ContinuationPoints
from pipeline.opcua.services.reply import Reply
from pipeline.opcua.services.translate import translate
from pipeline.opcua.sessions import Request, Service, Session
from pipeline.runtime.turns import Steps

_Codes = ua.StatusCodes
_RESULT = struct.Struct("<Iii")  # status, no continuation point, count
_PAGE_SIZE = struct.Struct("<12xI")  # after the time and version of the view
_NO_REFERENCES = _RESULT.pack(0, -1, 0)
_REST_BYTES = 4096  # suspended generators, and their selection
_SELECTION_BYTES = 2048
_STEP = 500
_KEPT_SELECTIONS = 16  # a client uses one or two


class _Rest(NamedTuple):
    """What a continuation point stands for."""

    taken: list[bytes]  # from `references`, but not yet sent
    references: Iterator[bytes]
    page_size: int


class _Response:
    """References fill it as far as the client's message size allows. What is left gets continuation points."""

    def __init__(self, session: Session, reply: Reply, count: int, points: ContinuationPoints[_Rest]) -> None:
        reply.add(INT32.pack(count))
        self.room = reply.room - len(EMPTY) - count * (_RESULT.size + POINT_SIZE)
        self._session, self._reply, self._points = session, reply, points
        self._new_points = 0
        self._has_references = False

    def refuse(self, code: int) -> None:
        self._reply.add(_RESULT.pack(code, -1, 0))

    def add_results(self, results: list[bytes]) -> None:
        """Takes them out of the list."""
        if results:
            self._reply.add(b"".join(results))
            results.clear()

    def add_page(self, rest: _Rest) -> Steps[None]:
        page, count, point, page_size = bytearray(), 0, None, rest.page_size
        for reference in chain(rest.taken, rest.references):
            # The very first goes even if it is too large, so that a client is told and does not ask for ever.
            if count == page_size or (len(page) + len(reference) > self.room and (count or self._has_references)):
                point = self._points.add(self._session, rest._replace(taken=[reference]), _REST_BYTES, self._new_points)
                if not point:
                    self.refuse(_Codes.BadNoContinuationPoints)
                    return
                self._new_points += 1
                break
            page += reference
            count += 1
            if not count % _STEP:
                yield
        self.room -= len(page)
        self._has_references |= count > 0
        head = STATUS_AND_COUNT.pack(0, POINT_SIZE) + point + INT32.pack(count) if point else _RESULT.pack(0, -1, count)
        self._reply.add(head + page)


class ViewServices:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._references = References(space)
        self._selections: dict[tuple[int, ua.NodeId, bytes], ReferenceFilter] = {}  # oldest first
        self._points: ContinuationPoints[_Rest] = ContinuationPoints(space.hub.budget)
        self.services: dict[int, Service] = {
            ua.ObjectIds.BrowseRequest_Encoding_DefaultBinary: self._browse,
            ua.ObjectIds.BrowseNextRequest_Encoding_DefaultBinary: self._browse_next,
            ua.ObjectIds.TranslateBrowsePathsToNodeIdsRequest_Encoding_DefaultBinary: partial(translate, space),
            ua.ObjectIds.RegisterNodesRequest_Encoding_DefaultBinary: self._register,
            ua.ObjectIds.UnregisterNodesRequest_Encoding_DefaultBinary: self._unregister,
        }

    def release(self, session: Session) -> None:
        self._points.release(session)

    def _browse(self, request: Request) -> Steps[None]:
        with Reply(request) as reply:
            yield from self._browse_into(reply, request)

    def _browse_into(self, reply: Reply, request: Request) -> Steps[None]:
        session, space, identity = request.session, self._space, request.session.identity
        if not request.body.node_id().is_null():
            raise ua.UaStatusCodeError(_Codes.BadViewIdUnknown)
        [most] = _PAGE_SIZE.unpack(request.body.read(_PAGE_SIZE.size))
        page_size = min(most or 2**32, limits.MAX_REFERENCES_PER_PAGE)
        nodes, selections = yield from scan_nodes(
            request.data, request.body, limits.MAX_NODES_PER_BROWSE, self._selection, reply.hold, _SELECTION_BYTES
        )
        yield from space.tree(identity).built()
        response = _Response(session, reply, len(nodes), self._points)
        table, of_tag, sees_all, denied = space.table, self._references.of_tag, not identity.patterns, []
        of_tags: list[bytes] = []  # results that are not yet in the reply
        for row, (node, wanted) in enumerate(zip(nodes, selections, strict=True)):
            if not row % _STEP:
                response.add_results(of_tags)
                yield
            if (
                sees_all
                and not wanted.status
                and isinstance(node, str)
                and (slot := table.slot_of.get(node)) is not None
            ):
                references = of_tag(node, slot, wanted)
                if not references:
                    of_tags.append(_NO_REFERENCES)
                    continue
                encoded = b"".join(references)
                if len(references) <= page_size and len(encoded) <= response.room:
                    response.room -= len(encoded)
                    of_tags.append(_RESULT.pack(0, -1, len(references)) + encoded)
                    continue
            response.add_results(of_tags)
            if isinstance(found := wanted.status or space.find(identity, node), int):
                response.refuse(found)
                denied += [node] * (found == _Codes.BadUserAccessDenied)
            else:
                yield from response.add_page(_Rest([], self._references.of(identity, node, found, wanted), page_size))
                yield
        response.add_results(of_tags)
        session.audit_denied("browse", denied)
        reply.send(EMPTY)

    def _selection(self, reader: BoundedBuffer) -> ReferenceFilter:
        key = direction, reference_type, rest = Primitives.Int32.unpack(reader), reader.node_id(), reader.read(9)
        if (wanted := self._selections.get(key)) is None:
            wanted = ReferenceFilter(self._space, direction, reference_type, *struct.unpack("<?II", rest))
            if not wanted.status:  # a refused type may be of any length
                self._selections[key] = wanted
            if len(self._selections) > _KEPT_SELECTIONS:
                del self._selections[next(iter(self._selections))]
        return wanted

    def _browse_next(self, request: Request) -> Steps[None]:
        release = Primitives.Boolean.unpack(request.body)
        count = read_count(request.body, limits.MAX_NODES_PER_BROWSE)
        with Reply(request) as reply:
            response = _Response(request.session, reply, count, self._points)
            for _ in range(count):
                rest = self._points.pop(request.session, Primitives.Bytes.unpack(request.body))
                if rest is None or release:
                    response.refuse(_Codes.Good if rest else _Codes.BadContinuationPointInvalid)
                else:
                    yield from response.add_page(rest)
                yield
            reply.send(EMPTY)

    def _register(self, request: Request) -> Steps[None]:
        """A name is already found by one look-up, so each id stands for itself, and nothing is kept."""
        yield from self._skip_ids(request)
        request.reply(request.data[: request.body.cur_pos])

    def _unregister(self, request: Request) -> Steps[None]:
        yield from self._skip_ids(request)
        request.reply()

    def _skip_ids(self, request: Request) -> Steps[None]:
        for row in range(read_count(request.body, limits.MAX_NODES_PER_BROWSE)):
            request.body.skip_node_id()
            if not row % _STEP:
                yield
