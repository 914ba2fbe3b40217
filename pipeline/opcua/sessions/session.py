"""A client's session, and a request as a service sees it."""

import asyncio
import math
import re
import secrets
import struct
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypeVar

from asyncua import ua
from asyncua.ua.ua_binary import Primitives, struct_from_binary, struct_to_binary

from pipeline.auth.audit import Denials, audit
from pipeline.auth.chains import Chain
from pipeline.model.access import Identity, Role
from pipeline.opcua.asyncua_adapter.connection import SecureConversation
from pipeline.opcua.asyncua_adapter.decoding import BoundedBuffer
from pipeline.opcua.encoding.wire import NULL, TICKS_AT_1970, Node, name_of, ticks_now
from pipeline.opcua.sessions.endpoints import Endpoints
from pipeline.publisher.budget import Share
from pipeline.runtime.sender_clock import SenderClock
from pipeline.runtime.turns import Steps

T = TypeVar("T")

VIA = "opcua"
NOBODY = Identity("", Role.NONE, VIA)

_MAX_FIELDS = 200_000  # that asyncua's slow decoder may read in one go
_MAX_FIELDS_BEFORE_LOGIN = 2_000
_RESPONSE_HEADER = struct.Struct("<BBHqIIx4s3x")  # with the type id before it
# A short type id, one of our tokens, and neither an audit entry nor an additional header.
_USUAL_HEADER = re.compile(rb"(?s)\x01\0(..)\x05\0\0\x20\0\0\0(.{32})(.{16})(?:\xff{4}|\0{4})(.{4})\0\0\0")
_STAMP_AND_HANDLE = struct.Struct("<qI4x")
_FOUR_BYTE = ua.NodeIdType.FourByte.value
_TO_RESPONSE = ua.ObjectIds.ReadResponse_Encoding_DefaultBinary - ua.ObjectIds.ReadRequest_Encoding_DefaultBinary


class SecureChannel(Protocol):
    """What sessions and services know of the connection that carries their requests."""

    address: str
    connection: SecureConversation
    endpoints: Endpoints
    sessions: "set[Session]"
    running: "dict[Request, asyncio.Task[None]]"
    share: Share
    hung_up: asyncio.Future[None]
    greeted: bool
    logged_in: bool
    max_response: int
    idle_since: float
    last_heard: float

    @property
    def closed(self) -> bool: ...
    @property
    def congested(self) -> bool: ...
    @property
    def overloaded(self) -> bool: ...
    def send(self, request_id: int, message: bytes) -> None: ...
    def accept_login(self) -> None: ...
    def probe_link(self) -> None: ...
    def abandon(self, wanted: "Callable[[Request], bool]", code: int) -> int: ...
    def close(self, code: int = 0, reason: str = "", stopping: bool = False) -> None: ...


class Session:
    def __init__(self, channel: SecureChannel, params: ua.CreateSessionParameters, timeout: float) -> None:
        self.id = ua.NodeId(secrets.token_bytes(16), 1)
        self.token = ua.NodeId(secrets.token_bytes(32), 0)
        self.nonce = secrets.token_bytes(32)
        self.name = (params.SessionName or f"session {secrets.token_hex(4)}")[:200]
        self.client_uri = (params.ClientDescription.ApplicationUri or "")[:300]
        self.channel: SecureChannel | None = channel
        self.address = channel.address
        self.certificate = channel.connection.certificate
        self.chain = channel.connection.chain
        self.security = channel.connection.policy_uri, channel.connection.mode
        self.identity = NOBODY
        self.timeout = timeout
        self.user_chain: Chain = ()  # if the user logged in with a certificate
        self.created = self.last_request = time.monotonic()
        self.clock = SenderClock(introduced=True)
        self.closed = False
        self.denials = Denials()
        self.write_turn, self.call_turn = asyncio.Lock(), asyncio.Lock()
        self._max_response = params.MaxResponseMessageSize or 2**32

    @property
    def activated(self) -> bool:
        return self.identity is not NOBODY

    def note(self, request: "Request") -> None:
        """Call this for every request of the session that has passed its checks."""
        self.last_request = request.read_at
        request.sent = self.clock.sent(request.stamp, request.read_at)

    @property
    def secure(self) -> bool:
        return self.certificate is not None

    @property
    def congested(self) -> bool:
        """Nothing more should be sent for now."""
        return self.channel is None or self.channel.congested

    @property
    def max_response(self) -> int:
        return min(self._max_response, self.channel.max_response) if self.channel else self._max_response

    def audit(self, action: str, code: int, **details: object) -> None:
        audit(action, self.identity.name, VIA, ua.StatusCode(code).name, address=self.address, **details)

    def audit_denied(self, action: str, nodes: Sequence[Node], code: int = ua.StatusCodes.BadUserAccessDenied) -> None:
        if nodes:
            outcome, names = ua.StatusCode(code).name, map(name_of, nodes)
            self.denials.note(action, self.identity.name, VIA, outcome, len(nodes), names, address=self.address)


class Request:
    """It is answered once, at any time. An answer for a client that has gone is dropped."""

    session: Session  # every service but those that make sessions gets one that is activated

    def __init__(self, channel: SecureChannel, request_id: int, message: bytes, received: float = math.inf) -> None:
        self.channel = channel
        self.read_at = time.monotonic()
        self.received = min(received, self.read_at)  # the earliest that its first bytes may have come
        self.sent = self.received  # when it left the client, once its session's clock has judged that
        self.answered = False
        self._id = request_id
        usual = _USUAL_HEADER.match(message)
        self.service, self.token, fixed, hint, end = _split_usual(usual) if usual else _split_header(message)
        ticks, handle = _STAMP_AND_HANDLE.unpack(fixed)
        self.handle: int = handle
        self.stamp: float = (ticks - TICKS_AT_1970) / 1e7  # by the client's clock; 0 or less if it has none
        self.timeout_hint = int.from_bytes(hint, "little") / 1000
        self.data = message[end:]

    @cached_property
    def body(self) -> BoundedBuffer:
        return BoundedBuffer(self.data)

    def decode(self, kind: type[T]) -> T:
        """The next structure in the body."""
        budget = _MAX_FIELDS if self.channel.logged_in else _MAX_FIELDS_BEFORE_LOGIN
        reader = BoundedBuffer(self.data, self.body.cur_pos, budget)
        try:
            decoded: T = struct_from_binary(kind, reader)
        except ua.UaStatusCodeError:
            raise
        except Exception as error:  # asyncua raises whatever bad bytes happen to cause
            raise ua.UaStatusCodeError(ua.StatusCodes.BadDecodingError) from error
        self.body.seek(reader.cur_pos)
        return decoded

    def reply(self, *parts: bytes | bytearray) -> None:
        """Send the fields of the response that follow its header."""
        self._send(b"".join((self._header(self.service + _TO_RESPONSE, 0), *parts)))

    def respond(self, response: Any) -> None:
        response.ResponseHeader.RequestHandle = self.handle
        self._send(struct_to_binary(response))

    def fail(self, code: int) -> None:
        self._deliver(self.fault(code))

    def fault(self, code: int) -> bytes:
        return self._header(ua.ObjectIds.ServiceFault_Encoding_DefaultBinary, code)

    def _header(self, type_id: int, code: int) -> bytes:
        return _RESPONSE_HEADER.pack(_FOUR_BYTE, 0, type_id, ticks_now(), self.handle, code, NULL)

    def _send(self, message: bytes) -> None:
        if len(message) > getattr(self, "session", self.channel).max_response:
            self.fail(ua.StatusCodes.BadResponseTooLarge)
        else:
            self._deliver(message)

    def _deliver(self, message: bytes) -> None:
        if not self.answered:
            self.answered = True
            self.channel.send(self._id, message)


_Header: TypeAlias = tuple[int, ua.NodeId, bytes, bytes, int]  # service, token, stamp and handle, timeout hint, size


def _split_usual(header: re.Match[bytes]) -> _Header:
    service, token, fixed, hint = header.groups()
    return int.from_bytes(service, "little"), ua.NodeId(token), fixed, hint, header.end()


def _split_header(message: bytes) -> _Header:
    header = BoundedBuffer(message)
    type_id, token, fixed = header.node_id(), header.node_id(), header.read(_STAMP_AND_HANDLE.size)
    service = type_id.Identifier if isinstance(type_id.Identifier, int) and not type_id.NamespaceIndex else 0
    Primitives.Bytes.unpack(header)  # AuditEntryId
    hint = header.read(4)
    header.node_id()  # AdditionalHeader, which no service here uses
    if header.read(1) != b"\0":
        Primitives.Bytes.unpack(header)
    return service, token, fixed, hint, header.cur_pos


# A service answers at once, or returns its work. Steps are run before the client's next request, and may end by
# returning an awaitable. An awaitable is run beside the next requests.
Work: TypeAlias = Steps[Awaitable[None] | None] | Awaitable[None] | None
Service: TypeAlias = Callable[[Request], Work]
