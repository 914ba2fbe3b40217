"""One client's TCP connection: framing, the handshake, and running its requests in order and in turns.

Nothing more is read from a client while its own requests or its unread responses are backed up. All that it makes us
hold, coming in or going out, is charged to its share of the byte budget.
"""

import asyncio
import fcntl
import logging
import math
import socket
import struct
import termios
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import cast

from asyncua import ua
from asyncua.common.connection import TransportLimits
from asyncua.ua.ua_binary import struct_from_binary, struct_to_binary, uatcp_to_binary

from pipeline.opcua.asyncua_adapter.connection import ChannelError, SecureConversation
from pipeline.opcua.asyncua_adapter.decoding import BoundedBuffer
from pipeline.opcua.limits import MAX_RESPONSE_SIZE, largest_request
from pipeline.opcua.sessions.endpoints import Endpoints
from pipeline.opcua.sessions.manager import SessionManager
from pipeline.opcua.sessions.session import Request, Session
from pipeline.publisher.backlog import PROBE_EVERY, SocketBacklog
from pipeline.runtime.turns import Steps, Turn, next_turn

log = logging.getLogger(__name__)

_HEADER = struct.Struct("<3sxI")
_SMALLEST_CHUNK, _LARGEST_CHUNK = 8192, 2**16
_SIZE_BEFORE_LOGIN = 2**16
_UNSENT_BYTES = 2**20  # past this the client counts as congested
_CHUNKS_AT_ONCE = 8  # of a large response, which is encrypted only as fast as the client reads it
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
_MAX_RUNNING = 1000  # requests that wait for something, such as a device
_SHORTEST_TOKEN, _LONGEST_TOKEN = 1_000, 3_600_000  # milliseconds
_MUST_FINISH = ua.ObjectIds.WriteRequest_Encoding_DefaultBinary, ua.ObjectIds.CallRequest_Encoding_DefaultBinary
_LOGIN = ua.ObjectIds.ActivateSessionRequest_Encoding_DefaultBinary
_OPEN = ua.ObjectIds.OpenSecureChannelRequest_Encoding_DefaultBinary


class TcpChannel(asyncio.Protocol):
    connection: SecureConversation  # from the Hello on
    endpoints: Endpoints  # likewise, with the server's certificate as it was then

    def __init__(self, manager: SessionManager) -> None:
        self.sessions: set[Session] = set()
        self.address = ""
        self.share = manager.hub.budget.share(self._shed)
        self.hung_up: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.logged_in = False
        self.max_response = MAX_RESPONSE_SIZE
        self.idle_since = time.monotonic()  # when it last had an activated session
        self.last_heard = self.idle_since
        self.greeted = False
        self._manager = manager
        self._input = bytearray()
        self._max_chunk = _SMALLEST_CHUNK
        self._steps: Steps[None] | None = None
        self.running: dict[Request, asyncio.Task[None]] = {}  # beside the next requests
        self._running_bytes = 0
        self._turn = Turn()
        self._turn_asked = self._socket_full = self._paused = False
        self._output: deque[tuple[int, ua.MessageType, memoryview]] = deque()  # what is not yet encoded
        self._output_bytes = self._charged = 0
        self._backlog_since = math.inf  # the earliest that any byte in hand may have come
        self._unread_since = math.inf  # the same for the bytes in the socket, if reading was paused
        self._read_from = math.inf  # the same for the bytes that were read last
        self._probed: SocketBacklog | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_UNSENT_BYTES)
        self.address = (transport.get_extra_info("peername") or ("",))[0]
        link = transport.get_extra_info("socket")
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            link.setsockopt(socket.IPPROTO_TCP, option, value)
        self._manager.connected(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._hang_up()
        self._let_go()
        self.abandon(lambda request: True, ua.StatusCodes.BadSecureChannelClosed)
        self._manager.disconnected(self)

    def data_received(self, data: bytes) -> None:
        self.last_heard = time.monotonic()
        self._read_from = min(self.last_heard, self._unread_since)
        if self._probed:
            self._read_from = min(self._read_from, self._probed.earliest())
        self._forget_pause_if_drained()
        if not self._input and not (self.greeted and self.connection.partial_size):
            self._backlog_since = self._read_from
        self._input += data
        if self._turn_asked:
            self._pause_reading()
        elif len(data) >= _LARGEST_CHUNK // 2:  # or the first turns of many large requests would come together
            self._ask_for_turn()
        else:
            self._take_turn()

    def pause_writing(self) -> None:
        self._socket_full = True

    def resume_writing(self) -> None:
        self._socket_full = False
        self._ask_for_turn()
        asyncio.get_running_loop().call_soon(self._manager.writable, self)

    def send(self, request_id: int, message: bytes, kind: ua.MessageType = ua.MessageType.SecureMessage) -> None:
        if self.closed:
            return
        if self._output or len(message) > _CHUNKS_AT_ONCE * _LARGEST_CHUNK:
            self._output.append((request_id, kind, memoryview(message)))
            self._output_bytes += len(message)
            self._ask_for_turn()
        else:
            self._transport.write(b"".join(self.connection.encode(message, kind, request_id)))
        self._charge()

    def accept_login(self) -> None:
        self.logged_in = True
        self.connection.limit_requests(largest_request(self._manager.hub))

    def probe_link(self) -> None:
        """For a client that does not date its requests. Then only the link can tell that one was held up."""
        if not self._probed:
            self._probed = SocketBacklog(self._transport.get_extra_info("socket"))
            self._check_link()

    def _check_link(self) -> None:
        if self._probed and not self.closed:
            self._probed.check_link()
            asyncio.get_running_loop().call_later(PROBE_EVERY, self._check_link)

    def close(self, code: int = 0, reason: str = "", stopping: bool = False) -> None:
        if not stopping:
            self._hang_up()
        if self.closed:
            return
        if code == ua.StatusCodes.BadSecurityChecksFailed:
            reason = "see the server's log"  # a stranger must not learn which check failed
        if code:
            self._transport.write(uatcp_to_binary(ua.MessageType.Error, ua.ErrorMessage(ua.StatusCode(code), reason)))
        if self._transport.get_write_buffer_size():
            self._transport.abort()  # a plain close would wait for ever for a client that does not read
        else:
            self._transport.close()

    def _hang_up(self) -> None:
        if not self.hung_up.done():
            self.hung_up.set_result(None)

    def _let_go(self) -> None:
        self._input.clear()
        self._output.clear()
        self._steps = None
        if self.greeted:
            self.connection.drop_partial()
        self.share.close()

    def _shed(self) -> None:
        reason = f"it made the gateway hold {self.share.held:,} bytes, and there is no room for more"
        self._manager.refuse(self, ChannelError(ua.StatusCodes.BadTcpNotEnoughResources, reason))
        self._let_go()

    def _charge(self) -> None:
        """Bring the share up to date with what the connection holds."""
        if self.closed:
            return
        held = len(self._input) + self._running_bytes + self._output_bytes + self._transport.get_write_buffer_size()
        more = held + (self.connection.partial_size if self.greeted else 0) - self._charged
        self._charged += more
        if more < 0:
            self.share.release(-more)
        elif more and not self.share.take(more):
            self._shed()

    def _pause_reading(self) -> None:
        self._paused = True
        self._unread_since = min(self._unread_since, time.monotonic())
        self._transport.pause_reading()

    def _forget_pause_if_drained(self) -> None:
        if self._unread_since < math.inf:
            link = self._transport.get_extra_info("socket")
            if not any(fcntl.ioctl(link.fileno(), termios.FIONREAD, bytes(4))):
                self._unread_since = math.inf

    def _resume_reading(self) -> None:
        self._forget_pause_if_drained()
        if self._paused:
            self._paused = False
            self._transport.resume_reading()

    def _ask_for_turn(self) -> None:
        if not self._turn_asked:
            self._turn_asked = True
            next_turn(self._take_turn)

    def _send_some(self) -> None:
        request_id, kind, rest = self._output.popleft()
        size = _CHUNKS_AT_ONCE * self.connection.chunk_payload()
        pieces = self.connection.encode(rest[:size], kind, request_id, more := len(rest) > size)
        if more:
            self._output.appendleft((request_id, kind, rest[size:]))
            self._transport.writelines(pieces)
        else:
            self._output_bytes -= len(cast(bytes, rest.obj))
            self._transport.write(b"".join(pieces))  # a view would keep the whole message, which is no longer charged
        if not self.congested:
            asyncio.get_running_loop().call_soon(self._manager.writable, self)

    def _take_turn(self) -> None:
        self._turn_asked = False
        self._turn, begun = Turn(), False
        try:
            while not self.closed:
                if self._socket_full or (begun and self._has_work() and self._turn.over):
                    self._pause_reading()
                    if not self._socket_full:
                        self._ask_for_turn()
                    break
                begun = True  # every turn takes a step
                if self._output:
                    self._send_some()
                elif self._steps is not None:
                    if next(self._steps, self) is self:
                        self._steps = None
                elif not self._take_chunk():
                    self._resume_reading()
                    break
            self._charge()
        except ChannelError as error:
            self._manager.refuse(self, error)
        except ua.UaStatusCodeError as error:
            self._manager.refuse(self, self._explain(error.code))
        except Exception as error:  # asyncua raises whatever bad bytes happen to cause
            reason = f"its message failed a check ({type(error).__name__})"
            self._manager.refuse(self, ChannelError(ua.StatusCodes.BadSecurityChecksFailed, reason))

    def _explain(self, code: int) -> ChannelError:
        if code != ua.StatusCodes.BadRequestTooLarge or not self.logged_in:
            return ChannelError(code, "its message is too large or malformed")
        advice = "The limit is `opcua.max_message_size`, or a tenth of `client_memory` if that is less"
        return ChannelError(code, f"its request is larger than {largest_request(self._manager.hub):,} bytes", advice)

    def _has_work(self) -> bool:
        return self._steps is not None or bool(self._input or self._output)

    def _take_chunk(self) -> bool:
        if len(self._input) < _HEADER.size:
            return False
        kind, size = _HEADER.unpack_from(self._input)
        if kind not in ((b"MSG", b"OPN", b"CLO") if self.greeted else (b"HEL",)):
            raise ChannelError(ua.StatusCodes.BadTcpMessageTypeInvalid, "it does not speak OPC UA")
        if not _HEADER.size < size <= self._max_chunk:
            raise ChannelError(ua.StatusCodes.BadTcpMessageTooLarge, f"it sent a chunk of {size} bytes")
        if len(self._input) < size:
            return False
        chunk = bytes(self._input[:size])
        del self._input[:size]
        if kind == b"HEL":
            self._greet(struct_from_binary(ua.Hello, BoundedBuffer(chunk, _HEADER.size)))
        elif message := self.connection.receive(chunk):
            if kind == b"CLO":
                self.close()
                return True
            request = Request(self, *message, self._backlog_since)
            self._backlog_since = self._read_from  # all that is left came with the last read
            if kind == b"OPN":
                self._open(message[0], request)
            else:
                self._steps = self._serve(request)
        return True

    def _greet(self, hello: ua.Hello) -> None:
        if min(hello.ReceiveBufferSize, hello.SendBufferSize) < _SMALLEST_CHUNK:
            raise ChannelError(
                ua.StatusCodes.BadTcpNotEnoughResources, f"its buffers are under {_SMALLEST_CHUNK} bytes"
            )
        self._max_chunk = min(hello.SendBufferSize, _LARGEST_CHUNK)
        self._hello = hello
        # node-opcua hangs up on a chunk larger than those that we take, whatever it asked for.
        limits = TransportLimits(self._max_chunk, min(hello.ReceiveBufferSize, self._max_chunk))
        self.endpoints = self._manager.endpoints()
        self.connection = SecureConversation(self.endpoints.policies, limits, self._manager.check_certificate)
        # Not `largest_request`, which CreateSession tells: asyncua's client holds our responses to this size too.
        self.connection.limit_requests(self._manager.settings.max_message_size)
        answer = ua.Acknowledge(
            ReceiveBufferSize=limits.max_recv_buffer,
            SendBufferSize=limits.max_send_buffer,
            MaxMessageSize=limits.max_message_size,
            MaxChunkCount=limits.max_chunk_count,
        )
        self.connection.limit_requests(_SIZE_BEFORE_LOGIN)
        self.greeted = True
        self._transport.write(uatcp_to_binary(ua.MessageType.Acknowledge, answer))

    def _open(self, request_id: int, request: Request) -> None:
        params = request.decode(ua.OpenSecureChannelParameters)
        params.RequestedLifetime = min(max(params.RequestedLifetime or _LONGEST_TOKEN, _SHORTEST_TOKEN), _LONGEST_TOKEN)
        try:
            if request.service != _OPEN:
                raise ChannelError(ua.StatusCodes.BadServiceUnsupported, "it asked for a service in place of a channel")
            if params.ClientProtocolVersion != self._hello.ProtocolVersion:
                raise ChannelError(ua.StatusCodes.BadProtocolVersionUnsupported, "it names two protocol versions")
            response = ua.OpenSecureChannelResponse(Parameters=self.connection.issue(params))
        except ChannelError as error:
            self.send(request_id, request.fault(error.code), ua.MessageType.SecureOpen)
            raise
        response.ResponseHeader.RequestHandle = request.handle
        asked = self._hello.MaxMessageSize, self._hello.MaxChunkCount * self.connection.chunk_payload()
        self.max_response = min(limit for limit in (*asked, MAX_RESPONSE_SIZE) if limit)
        self.send(request_id, struct_to_binary(response), ua.MessageType.SecureOpen)

    def _serve(self, request: Request) -> Steps[None]:
        try:
            work = self._manager.dispatch(request)
            if isinstance(work, Generator):
                work = yield from work
            if work is not None:
                self._run_beside(request, work)
        except Exception as error:
            _fail(request, error)

    def _run_beside(self, request: Request, work: Awaitable[None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            del self.running[request]
            self._running_bytes -= len(request.data)
            self._charge()

        async def run() -> None:
            try:
                await work
            except Exception as error:
                _fail(request, error)

        self.running[request] = self._manager.errands.spawn(run())
        self.running[request].add_done_callback(finished)
        self._running_bytes += len(request.data)
        self._turn.end()  # it begins before the client's next request does

    def abandon(self, wanted: Callable[[Request], bool], code: int) -> int:
        """Fail running requests, and count them. A write or a call goes on, so that its answer is true."""
        doomed = [
            each for each in self.running if each.service not in _MUST_FINISH and not each.answered and wanted(each)
        ]
        for request in doomed:
            if request.service == _LOGIN:  # so that it holds no place in the line of logins
                asyncio.get_running_loop().call_soon(self.running[request].cancel)  # once it has begun
            request.fail(code)
        return len(doomed)

    @property
    def closed(self) -> bool:
        return self._transport.is_closing()

    @property
    def congested(self) -> bool:
        return self._socket_full or bool(self._output)

    @property
    def overloaded(self) -> bool:
        return len(self.running) >= _MAX_RUNNING or self._running_bytes > self._manager.hub.budget.each // 2


def _fail(request: Request, error: Exception) -> None:
    if isinstance(error, ua.UaStatusCodeError):
        request.fail(error.code)
    elif isinstance(error, struct.error | ua.UaError):
        request.fail(ua.StatusCodes.BadDecodingError)
    else:
        log.error("service %d failed", request.service, exc_info=error)
        request.fail(ua.StatusCodes.BadInternalError)
