"""A session with a server. It outlives a lost connection, so that the server can replay what was missed."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from asyncua import ua
from cryptography.exceptions import InvalidSignature

from pipeline.model import status
from pipeline.model.driver import Closed, DeviceLog, Keeper, Link, LinkError
from pipeline.runtime.sender_clock import SenderClock
from pipeline.runtime.tasks import Tasks
from workers.engine import tcp
from workers.opcua import trust
from workers.opcua.address import Address, parse_address
from workers.opcua.library import POLICIES, BareClient, Watcher, decode_list, split_response
from workers.opcua.settings import OpcUaClientSettings

T = TypeVar("T")
Codes = ua.StatusCodes

_MODES = {"encrypt": ua.MessageSecurityMode.SignAndEncrypt, "sign": ua.MessageSecurityMode.Sign}
_HEARTBEAT = 2.0
_GOODBYE = 2.0  # the longest wait for a session to close
_MOST_A_CALL = 1000  # also where the server states no limit
_DISTRUSTED = (Codes.BadSecurityChecksFailed, Codes.BadCertificateUntrusted, Codes.BadCertificateInvalid)
_DENIED = (Codes.BadUserAccessDenied, Codes.BadIdentityTokenInvalid, Codes.BadIdentityTokenRejected)
_OUT_OF_WORK = (ua.ServerState.Failed, ua.ServerState.Suspended, ua.ServerState.Shutdown)  # its values stand still
_HEALTH = (ua.NodeId(ua.ObjectIds.Server_ServerStatus_State), ua.NodeId(ua.ObjectIds.Server_NamespaceArray))
_SESSION_ENDED = (
    Codes.BadSessionIdInvalid,
    Codes.BadSessionClosed,
    Codes.BadSessionNotActivated,
    Codes.BadSecureChannelIdInvalid,
)
_TOO_LARGE = (Codes.BadResponseTooLarge, Codes.BadEncodingLimitsExceeded)
_STOPPING = (Codes.BadShutdown, Codes.BadServerHalted)


class Fault(LinkError):
    """The server refused a whole call."""

    def __init__(self, request: object, code: int) -> None:
        service = type(request).__name__.removesuffix("Request")
        super().__init__(f"the server refused {service}: {ua.StatusCode(ua.UInt32(code)).name}")
        self.code = code


@dataclass(frozen=True)
class Limits:
    """The most operations in one call."""

    read: int = 1
    write: int = 1
    browse: int = 1
    items: int = 1


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # asyncua raises whatever bad bytes happen to cause
        raise LinkError(f"the server sent a malformed message: {error}") from None


class Session:
    def __init__(self, settings: OpcUaClientSettings, link: Link) -> None:
        self.settings = settings
        self.limits = Limits()
        self.namespaces: list[str] = []
        self.failure: str | None = "the connection is closed"
        self.tasks = Tasks()  # ended with the connection
        self.clock = SenderClock(introduced=True)  # the server's, as its responses show it
        self.stamp = 0.0  # its time in the last response
        self._link = link
        self._failure_kind: type[LinkError] = Closed
        self._watcher: Watcher | None = None
        self._client = self._new_client()
        self._resumable = False
        self._used = False  # whether `open` has ever returned with this session

    @property
    def keeper(self) -> Keeper:
        return self._link.keeper

    @property
    def log(self) -> DeviceLog:
        return self._link.keeper.log

    def trace_switched(self) -> None:
        from workers.opcua.channel_trace import ChannelTrace

        self._watcher = ChannelTrace(trace) if (trace := self.keeper.trace) else None
        self._client.set_watcher(self._watcher)

    async def open(self) -> bool:
        """Returns whether the last session goes on, with its subscriptions."""
        try:
            async with asyncio.timeout(self.settings.connect_timeout) as self._connecting:
                await self._connect()
        except (OSError, ValueError, InvalidSignature, ua.UaError) as error:
            raise LinkError(self._explain(error)) from None
        self.failure, self._resumable = None, True
        self._client.watch(lambda: self.fail("the server closed the connection", Closed))
        before = self.namespaces
        await self._learn_server()
        self.tasks.spawn(self._keep_alive())
        resumed, self._used = self._used, True
        return resumed and self.namespaces[: len(before)] == before

    async def close(self) -> bool:
        """Returns whether the session was ended on purpose. One whose connection failed is left for `open`."""
        working, self.failure, self._failure_kind = self.failure is None, "the connection is closed", Closed
        try:
            await self.tasks.cancel()
            if working:
                self._resumable = False
                with suppress(OSError, ua.UaError):
                    async with asyncio.timeout(min(_GOODBYE, self.settings.timeout)):
                        await self._client.exchange(ua.CloseSessionRequest(DeleteSubscriptions=True), _GOODBYE)
                        await self._client.close_secure_channel()
                        self._client.disconnect_socket()
        finally:
            self._client.abort()
        return working

    def fail(self, reason: str, kind: type[LinkError] = LinkError) -> LinkError:
        """Ends the connection, and gives its first failure. After Closed, the engine reconnects quietly."""
        if self.failure is None:
            self.failure, self._failure_kind = reason, kind
            self._client.abort()
            (self.keeper.closed if kind is Closed else self._link.on_lost)(reason)
        return self._failure_kind(self.failure)

    async def abandon(self, reason: str) -> LinkError:
        """Ends the session and the connection, so that nothing that the server has queued is ever taken."""
        self._resumable = False
        with suppress(LinkError):
            await self.call(ua.CloseSessionRequest(DeleteSubscriptions=True), _GOODBYE)
        return self.fail(reason, Closed)

    def check_open(self) -> None:
        if self.failure is not None:
            raise self._failure_kind(self.failure)

    async def call(self, request: Any, patience: float | None = None) -> bytes:
        """The response after its header. The request leaves before anything else can run."""
        self.check_open()
        seconds = patience or self.settings.timeout
        overdue = asyncio.get_running_loop().call_later(seconds / 2, self._nudge)
        try:
            async with asyncio.timeout(seconds):
                code, self.stamp, body = split_response(await self._client.exchange(request, seconds))
        except TimeoutError:
            if trace := self.keeper.trace:
                trace.note(f"timeout: no reply to {type(request).__name__} within {seconds:g} s")
            raise self.fail(f"no reply within {seconds:g} s") from None
        except (OSError, ua.UaError) as error:
            raise self.fail(f"the connection broke: {error}", Closed) from None
        finally:
            overdue.cancel()
        self.clock.sent(self.stamp, time.monotonic())
        if code in _SESSION_ENDED or code in _STOPPING:
            raise self.fail(str(Fault(request, code)), LinkError if code in _STOPPING else Closed)
        if status.is_bad(code):
            raise Fault(request, code)
        return body

    def _nudge(self) -> None:
        """A lost reply shows as a skipped number in the next, which ends the channel. Only silence times out."""
        if self.failure is None and self.settings.attempts > 1:
            self._client.send_and_forget(read_request(_HEALTH[:1]))

    def narrow(self, limit: Literal["read", "write", "items"], fault: Fault, tried: int) -> bool:
        """Lowers a limit that the server has and does not state. Returns whether it is worth trying fewer."""
        too_large = limit == "read" and fault.code in _TOO_LARGE
        if not (too_large or fault.code == Codes.BadTooManyOperations) or tried < 2:
            return False
        self.limits = replace(self.limits, **{limit: tried // 2})
        return True

    async def results(self, request: Any, kind: type[T], count: int) -> list[T]:
        """For a call that has a result for each of its operations."""
        return _results_in(await self.call(request), kind, count)

    @staticmethod
    def values_in(body: bytes, count: int) -> list[Any]:
        """The plain values of a Read response, with None for those that it refuses."""
        return [result.Value.Value if result.Value else None for result in _results_in(body, ua.DataValue, count)]

    async def attributes(self, nodes: Sequence[ua.NodeId], attribute: ua.AttributeIds) -> list[Any]:
        """Plain values, or None. For facts about nodes, not for tags."""
        values: list[Any] = []
        while batch := nodes[len(values) : len(values) + self.limits.read]:
            try:
                values += self.values_in(await self.call(read_request(batch, attribute)), len(batch))
            except Fault as fault:
                if not self.narrow("read", fault, len(batch)):
                    raise
        return values

    def node_of(self, address: str) -> ua.NodeId | None:
        """None if the server lacks its namespace."""
        namespace, identifier = parse_address(address)
        if isinstance(namespace, str):
            if namespace not in self.namespaces:
                return None
            namespace = self.namespaces.index(namespace)
        return ua.NodeId(identifier, namespace)

    def address_of(self, node: ua.NodeId) -> str:
        """By URI, since an index can change when the server restarts."""
        index = node.NamespaceIndex
        return str(Address(self.namespaces[index] if 0 < index < len(self.namespaces) else index, node.Identifier))

    def _new_client(self) -> BareClient:
        settings = self.settings
        client = BareClient(settings.url, settings.connect_timeout, settings.replay_window, self._settle)
        client.set_watcher(self._watcher)
        return client

    async def _settle(self) -> None:
        """The wait does not count against `connect_timeout`."""
        loop = asyncio.get_running_loop()
        left = (self._connecting.when() or 0) - loop.time()
        self._connecting.reschedule(None)
        await self.keeper.settle()
        self._connecting.reschedule(loop.time() + left)

    async def _connect(self) -> None:
        settings = self.settings
        security = None if settings.security == "none" else await self._choose_security()
        password = settings.password.get_secret_value() if settings.password else None

        async def open_channel() -> None:
            if security:
                self._client.secure(*security)
            await self._client.open_channel()

        if self._resumable:
            await open_channel()
            with suppress(ua.UaStatusCodeError):
                await self._client.activate_session(settings.username, password)
                return
            self._client.abort()
        self._client, self._resumable, self._used = self._new_client(), False, False
        await open_channel()
        created = await self._client.create_session()
        try:
            if password and self._client.would_expose_password():
                raise LinkError("the server wants the password in clear text; use `security: encrypt`")
            if password and not security:  # it is encrypted for whoever holds this certificate
                trust.verify_server(settings, created.ServerCertificate)
            await self._client.activate_session(settings.username, password)
        except (LinkError, ua.UaStatusCodeError):
            with suppress(OSError, ua.UaError):  # a PLC has room for few sessions
                await self._client.exchange(ua.CloseSessionRequest(), _GOODBYE)
            raise

    async def _choose_security(self) -> tuple[Any, ...]:
        own = await asyncio.to_thread(trust.own_credentials, self.settings)
        mode, endpoints = _MODES[self.settings.security], await self._new_client().connect_and_get_server_endpoints()
        for policy in POLICIES:
            for endpoint in endpoints:
                if (endpoint.SecurityPolicyUri, endpoint.SecurityMode) == (policy.URI, mode):
                    return policy, mode, own, trust.verify_server(self.settings, endpoint.ServerCertificate)
        offers = {f"{(each.SecurityPolicyUri or '').rpartition('#')[2]} {each.SecurityMode.name}" for each in endpoints}
        raise LinkError(
            f"the server has no {mode.name} endpoint with a current policy, only {', '.join(sorted(offers))}; "
            "turn one on there, or change the device's `security`"
        )

    def _explain(self, error: Exception) -> str:
        settings = self.settings
        cause = tcp.connect_cause(error, settings.connect_timeout)
        if isinstance(error, ua.UaStatusCodeError):
            cause = ua.StatusCode(error.code).name
            if error.code in _DENIED:
                cause += "; check `username` and `password`"
            elif error.code in _DISTRUSTED and settings.security != "none":
                cause += f"; make the server trust {settings.certificate or settings.own_directory / 'client.der'}"
        return f"cannot connect to {settings.url}: {cause}"

    async def _learn_server(self) -> None:
        ids = ua.ObjectIds
        facts = (
            ids.Server_ServerCapabilities_OperationLimits_MaxNodesPerRead,
            ids.Server_ServerCapabilities_OperationLimits_MaxNodesPerWrite,
            ids.Server_ServerCapabilities_OperationLimits_MaxNodesPerBrowse,
            ids.Server_ServerCapabilities_OperationLimits_MaxMonitoredItemsPerCall,
        )
        self.limits = Limits()
        stated = await self.attributes([ua.NodeId(fact) for fact in facts], ua.AttributeIds.Value)
        self.limits = Limits(*(min(limit or _MOST_A_CALL, _MOST_A_CALL) for limit in stated))
        self.namespaces = await self._check_health()

    async def _check_health(self) -> list[str]:
        """Returns the server's namespaces."""
        state, namespaces = await self.attributes(_HEALTH, ua.AttributeIds.Value)
        if state in _OUT_OF_WORK:
            raise self.fail(f"the server's state is {ua.ServerState(state).name}")
        return list(namespaces or ())

    async def _keep_alive(self) -> None:
        """Notices a silent server however slow the subscriptions are, and renews the channel's keys."""
        renewed = time.monotonic()
        try:
            while True:
                await asyncio.sleep(min(_HEARTBEAT, self._client.secure_channel_timeout / 8000))
                if time.monotonic() - renewed > self._client.secure_channel_timeout / 2000:
                    renewed = time.monotonic()
                    await self._client.renew_channel()
                with suppress(Fault):  # a busy server's refusal is an answer too
                    namespaces = await self._check_health() or self.namespaces
                    if namespaces[: len(self.namespaces)] != self.namespaces:  # a write would go to another node
                        raise self.fail("the server has numbered its namespaces anew")
                    self.namespaces = namespaces
        except (LinkError, OSError, ua.UaError) as error:
            self.fail(f"the secure channel could not be kept: {error!r}")


def _results_in(body: bytes, kind: type[T], count: int) -> list[T]:
    with decoding():
        if len(results := decode_list(kind, body)) != count:
            raise ValueError(f"{len(results)} results for {count} operations")
    return results


def read_request(nodes: Sequence[ua.NodeId], attribute: ua.AttributeIds = ua.AttributeIds.Value) -> ua.ReadRequest:
    request = ua.ReadRequest()
    request.Parameters.TimestampsToReturn = ua.TimestampsToReturn.Source
    request.Parameters.NodesToRead = [ua.ReadValueId(node, attribute) for node in nodes]
    return request
