"""Every use of asyncua's internals: its client, without its own reconnecting, subscriptions and value objects."""

import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from asyncua import Client, ua
from asyncua.client.ua_client import UASocketProtocol
from asyncua.common.utils import Buffer
from asyncua.crypto import security_policies
from asyncua.ua import ua_binary
from cryptography import x509

from pipeline.formats.certificates import Credentials, application_uris
from workers.engine import names, tcp

T = TypeVar("T")

logging.getLogger("asyncua").setLevel(logging.CRITICAL)  # failures reach the user as LinkError

POLICIES = (  # strongest first; the deprecated ones are left out
    security_policies.SecurityPolicyAes256Sha256RsaPss,
    security_policies.SecurityPolicyAes128Sha256RsaOaep,
    security_policies.SecurityPolicyBasic256Sha256,
)
_MAX_MESSAGE = 64 * 2**20


class Watcher(Protocol):
    """Sees each message of a channel as it is before signing and encryption."""

    def greeted(self) -> None: ...

    def sent(self, message: bytes, request: int) -> None: ...

    def received(self, message: bytes, request: int, awaited: bool) -> None: ...

    def received_plain(self, message: ua.Acknowledge | ua.ErrorMessage) -> None: ...

    def refused(self, error: Exception) -> None: ...


class BareClient(Client):  # type: ignore[misc]
    """One session, on one secure channel after another."""

    def __init__(self, url: str, timeout: float, session_seconds: float, settle: Callable[[], Awaitable[None]]) -> None:
        super().__init__(url, timeout)
        self._timeout, self._settle = timeout, settle
        self._watcher: Watcher | None = None
        self.name = self.description = "Ringway"
        self.application_uri, self.product_uri = f"urn:{socket.gethostname()}:ringway:client", "urn:ringway"
        self.session_timeout = round(1000 * session_seconds)
        self.max_messagesize = _MAX_MESSAGE
        self.uaclient.pre_request_hook = None  # so that a request leaves in the step that makes it

    @property
    def _protocol(self) -> UASocketProtocol:
        if self.uaclient.protocol is None:
            raise ConnectionError("the connection is closed")
        return self.uaclient.protocol

    def secure(self, policy: Any, mode: ua.MessageSecurityMode, own: Credentials, server: x509.Certificate) -> None:
        """For the next channel. A policy object holds the keys of just one."""
        self.application_uri = application_uris(own.certificate)[0]
        self.security_policy = policy(server, own.certificate, own.key, mode)
        self.uaclient.set_security(self.security_policy)

    async def connect_socket(self) -> None:
        *others, last = await names.resolve(host := self.server_url.hostname, self._timeout)
        for address in others:
            with suppress(OSError):
                await self.uaclient.connect_socket(address, self.server_url.port)
                break
        else:
            try:
                await self.uaclient.connect_socket(last, self.server_url.port)
            except BaseException:  # also when the time is up
                names.doubt(host)
                raise
        self.set_watcher(self._watcher)
        await self._settle()

    async def send_hello(self) -> None:
        if self._watcher:
            self._watcher.greeted()
        await super().send_hello()

    def set_watcher(self, watcher: Watcher | None) -> None:
        """For this channel and later ones. With none, asyncua's own methods run with nothing around them."""
        self._watcher = watcher
        if protocol := self.uaclient.protocol:
            for method in ("message_to_binary", "receive_from_header_and_body"):
                vars(protocol._connection).pop(method, None)
            if watcher:
                _wrap_channel(protocol, watcher)

    async def open_channel(self) -> None:
        await self.connect_socket()
        await self.send_hello()
        await self.open_secure_channel()

    async def open_secure_channel(self, renew: bool = False) -> None:
        try:
            await super().open_secure_channel(renew)
        except AssertionError:  # how asyncua takes a refusal that comes as a ServiceFault
            raise ua.UaStatusCodeError(ua.StatusCodes.BadSecurityChecksFailed) from None

    async def renew_channel(self) -> None:
        await self.open_secure_channel(renew=True)
        self.uaclient.revolve_security_token()

    def watch(self, on_closed: Callable[[], object]) -> None:
        self._protocol.on_connection_lost = lambda error: on_closed()

    def abort(self) -> None:
        """Drops the connection and leaves the session. What the kernel has not yet delivered never leaves."""
        if protocol := self.uaclient.protocol:
            protocol.on_connection_lost = None
            if (transport := protocol.transport) and not transport.is_closing():
                tcp.reset(transport)
        self.uaclient.protocol = None

    def would_expose_password(self) -> bool:
        if self.security_policy.Mode == ua.MessageSecurityMode.SignAndEncrypt:
            return False
        token = self.server_policy(ua.UserTokenType.UserName)
        return bool(token.SecurityPolicyUri == security_policies.SecurityPolicyNone.URI)

    def send_and_forget(self, request: Any) -> None:
        with suppress(OSError):
            self._protocol._send_request(request, self._timeout).cancel()

    async def exchange(self, request: Any, timeout_hint: float) -> bytes:
        """The whole encoded response. It waits for as long as its caller does."""
        return bytes(await self._protocol._send_request(request, timeout_hint))


def _wrap_channel(protocol: UASocketProtocol, watcher: Watcher) -> None:
    channel = protocol._connection
    encode, decode = channel.message_to_binary, channel.receive_from_header_and_body

    def message_to_binary(message: bytes, message_type: ua.MessageType, request_id: int) -> Any:
        chunks = encode(message, message_type=message_type, request_id=request_id)
        watcher.sent(message, request_id)
        return chunks

    def receive_from_header_and_body(header: Any, body: Buffer) -> Any:
        try:
            message = decode(header, body)
        except Exception as error:
            watcher.refused(error)
            raise
        if isinstance(message, ua.Message):
            waiter = protocol._callbackmap.get(request := message.request_id())
            watcher.received(bytes(message.body()), request, awaited=waiter is not None and not waiter.done())
        elif isinstance(message, ua.Acknowledge | ua.ErrorMessage):
            watcher.received_plain(message)
        return message

    vars(channel).update(message_to_binary=message_to_binary, receive_from_header_and_body=receive_from_header_and_body)


def decode_message(kind: Any, message: bytes) -> Any:
    """`kind` is a request or a response, whose first field is the id that the message starts with."""
    return ua_binary.struct_from_binary(kind, Buffer(message))


def split_response(raw: bytes) -> tuple[int, float, bytes]:
    """The service result of a response or a ServiceFault, its time by the server's clock, and its body."""
    buffer = Buffer(raw)
    ua_binary.nodeid_from_binary(buffer)
    header = ua_binary.struct_from_binary(ua.ResponseHeader, buffer)
    return header.ServiceResult.value, header.Timestamp.timestamp(), bytes(buffer)


def decode_list(kind: type[T], body: bytes) -> list[T]:
    buffer = Buffer(body, 4)
    return [ua_binary.struct_from_binary(kind, buffer) for _ in range(int.from_bytes(body[:4], "little", signed=True))]


def decode_variant(body: bytes, at: int) -> tuple[ua.Variant, int]:
    """The Variant at an offset, and where it ends."""
    buffer = Buffer(body, at)
    return ua_binary.variant_from_binary(buffer), buffer.cur_pos


def decode_node_id(body: bytes, at: int) -> tuple[ua.NodeId, int]:
    buffer = Buffer(body, at)
    return ua_binary.nodeid_from_binary(buffer), buffer.cur_pos


def end_of_value(code: int, body: bytes, at: int) -> int:
    """Of a built-in type. Raises ValueError if the bytes make no sense."""
    buffer = Buffer(body, at)
    try:
        ua_binary.unpack_uatype(ua.VariantType(code), buffer)
    except Exception as error:  # asyncua raises whatever bad bytes happen to cause
        raise ValueError(str(error)) from None
    return int(buffer.cur_pos)


def end_of_extension_object(body: bytes, at: int) -> int:
    buffer = Buffer(body, at)
    ua_binary.extensionobject_from_binary(buffer)
    return int(buffer.cur_pos)
