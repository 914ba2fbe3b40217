"""Who is connected: admits channels, routes requests, and ends what has expired or lost its rights."""

import asyncio
import logging
import shlex
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Protocol

from asyncua import ua
from cryptography import x509

from pipeline.auth.audit import audit
from pipeline.auth.chains import CertificateRefused, Chain
from pipeline.auth.trust import MAX_REJECTED, CertificateStore
from pipeline.config.sections.opcua import OpcUaSettings
from pipeline.formats.certificates import subject, thumbprint
from pipeline.opcua.asyncua_adapter.connection import ChannelError
from pipeline.opcua.sessions.endpoints import Endpoints
from pipeline.opcua.sessions.logins import Logins
from pipeline.opcua.sessions.session import VIA, Request, SecureChannel, Service, Session, Work
from pipeline.publisher.hub import Hub
from pipeline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

LOGIN_WITHIN = 60.0  # seconds that a connection may last without an activated session, or a session without a login
_SPARE_CHANNELS = 50  # for discovery, and for clients that are coming back
_SWEEP_EVERY = 1.0
_STRANGERS = "BadCertificateUntrusted", "BadCertificateChainIncomplete"
# The other outcomes of a check are hidden from the client (OPC 10000-4, 6.1.3).
_TOLD = {f"BadCertificate{whose}{step}" for whose in ("", "Issuer") for step in ("TimeInvalid", "UseNotAllowed")}
_CALL = ua.ObjectIds.CallRequest_Encoding_DefaultBinary


class SessionObserver(Protocol):
    """Whoever holds something for a session."""

    def writable(self, session: Session) -> None: ...
    def identity_changed(self, session: Session) -> None: ...
    def channel_lost(self, session: Session) -> None: ...
    def session_closed(self, session: Session, delete_subscriptions: bool) -> None: ...


class SessionManager:
    def __init__(
        self,
        hub: Hub,
        services: Mapping[int, Service],
        observer: SessionObserver,
        endpoints: Callable[[], Endpoints],
        certificates: CertificateStore,
    ) -> None:
        self.hub = hub
        self._services, self._observer = services, observer
        self.endpoints = endpoints
        self.sessions: dict[ua.NodeId, Session] = {}  # by token, oldest first
        self.errands = Tasks()  # they outlive their connection, so that a write or a call is finished and audited
        self.certificates = certificates
        self._trust_version: object = None
        self._channels: dict[SecureChannel, None] = {}  # oldest first
        self._unsaved: set[x509.Certificate] = set()
        self._logins = Logins(self, hub.accounts)
        self._sweeper: asyncio.TimerHandle | None = None

    @property
    def settings(self) -> OpcUaSettings:
        return self.hub.plan.settings.opcua

    def command(self, verb: str, argument: str) -> str:
        """A command line that the reader of the log can paste."""
        return f"ringway {verb} {shlex.quote(str(self.hub.plan.path))} {argument}"

    def connected(self, channel: SecureChannel) -> None:
        self._channels[channel] = None
        if len(self._channels) > self.settings.max_sessions + _SPARE_CHANNELS:
            # The longest silent without a session, so that parked sockets keep nobody out.
            oldest = min(self._channels, key=lambda other: (_in_use(other), bool(other.sessions), other.last_heard))
            del self._channels[oldest]
            self.refuse(oldest, ChannelError(ua.StatusCodes.BadTcpServerTooBusy, "there are too many connections"))
        self._plan_sweep()

    def disconnected(self, channel: SecureChannel) -> None:
        self._channels.pop(channel, None)
        for session in list(channel.sessions):
            if session.activated:
                self.detach(session)  # it may come back on another channel
            else:
                self.close_session(session)

    def writable(self, channel: SecureChannel) -> None:
        for session in list(channel.sessions):
            self._observer.writable(session)

    def refuse(self, channel: SecureChannel, error: ChannelError) -> None:
        self.report(channel, error)
        channel.close(error.code, str(error))

    def report(self, channel: SecureChannel, error: ChannelError) -> None:
        advice = f". {error.advice}" if error.advice else ""
        log.warning("refused the OPC UA client at %s: %s%s", channel.address, error, advice)
        audit("connect", "", VIA, error.cause, address=channel.address, reason=str(error))

    def check_certificate(self, chain: Chain) -> None:
        certificate = chain[0]
        try:
            self.certificates.check(chain, datetime.now(UTC))
        except CertificateRefused as refusal:
            advice = "Renew it, or set this box's clock" if refusal.status.endswith("TimeInvalid") else ""
            if refusal.status in _STRANGERS:
                advice = f"To let it in, run: {self.command('cert trust', thumbprint(certificate))}"
                if certificate not in self._unsaved and len(self._unsaved) < MAX_REJECTED:
                    self._unsaved.add(certificate)
                    self.errands.spawn(self._keep_stranger(certificate))
            code = getattr(ua.StatusCodes, refusal.status if refusal.status in _TOLD else "BadSecurityChecksFailed")
            reason = f"its certificate ({subject(certificate)}) {refusal}"
            raise ChannelError(code, reason, advice, refusal.status) from None

    async def _keep_stranger(self, certificate: x509.Certificate) -> None:
        try:
            await asyncio.to_thread(self.certificates.note_stranger, certificate)  # a flash disk can be slow
        except OSError as error:
            log.error("could not keep a rejected certificate: %s", error)
        finally:
            self._unsaved.discard(certificate)

    def dispatch(self, request: Request) -> Work:
        if request.channel.overloaded:
            raise ua.UaStatusCodeError(ua.StatusCodes.BadResourceUnavailable)
        if service := self._logins.services.get(request.service):
            return service(request)
        session = self.session_of(request)
        if not session.activated:
            session.audit("request", ua.StatusCodes.BadSessionNotActivated)
            self.close_session(session)
            raise ua.UaStatusCodeError(ua.StatusCodes.BadSessionNotActivated)
        session.note(request)
        request.session = session
        if request.service == _CALL and 0 < request.timeout_hint < request.read_at - min(
            request.sent, request.received
        ):
            session.audit("call", ua.StatusCodes.BadRequestTimeout)
            raise ua.UaStatusCodeError(ua.StatusCodes.BadRequestTimeout)
        if service := self._services.get(request.service):
            return service(request)
        name = ua.ObjectIdNames.get(request.service, "unknown").partition("Request")[0]
        session.audit("request", ua.StatusCodes.BadServiceUnsupported, service=name)
        raise ua.UaStatusCodeError(ua.StatusCodes.BadServiceUnsupported)

    def session_of(self, request: Request, any_channel: bool = False) -> Session:
        session = self.sessions.get(request.token)
        if session and (any_channel or session.channel is request.channel):
            return session
        code = ua.StatusCodes.BadSecureChannelIdInvalid if session else ua.StatusCodes.BadSessionIdInvalid
        audit("request", "", VIA, ua.StatusCode(code).name, address=request.channel.address)
        raise ua.UaStatusCodeError(code)

    def identity_changed(self, session: Session) -> None:
        self._observer.identity_changed(session)

    def detach(self, session: Session) -> None:
        if session.channel:
            session.channel.sessions.discard(session)
            session.channel = None
            self._observer.channel_lost(session)

    def close_session(self, session: Session, delete_subscriptions: bool = True) -> None:
        session.closed = True
        session.denials.flush(address=session.address)
        if session.channel:
            session.channel.abandon(lambda request: request.token == session.token, ua.StatusCodes.BadSessionClosed)
        del self.sessions[session.token]
        if session.activated:
            self._observer.session_closed(session, delete_subscriptions)
        if session.channel:
            session.channel.sessions.discard(session)
            session.channel = None

    def review_rights(self) -> None:
        """Follow the accounts, the trust list and the config as they are now."""
        revoked = self._no_longer_trusted()
        for session in list(self.sessions.values()):
            identity = self._logins.current(session.identity)
            held = (session.certificate, *session.user_chain[:1])
            reasons = [revoked[each] for each in held if each in revoked]
            if identity is None or reasons:
                reason = reasons[0] if reasons else "its login was withdrawn"
                session.audit("disconnect", ua.StatusCodes.BadUserAccessDenied, reason=reason)
                channel = session.channel
                self.close_session(session)
                if channel and not channel.sessions:
                    channel.close(ua.StatusCodes.BadUserAccessDenied, "its login was withdrawn")
            elif identity != session.identity:
                session.identity = identity
                self.identity_changed(session)
        for channel in list(self._channels):
            if channel.greeted and channel.connection.certificate in revoked:
                channel.close(ua.StatusCodes.BadSecurityChecksFailed, "its certificate was rejected")

    def _no_longer_trusted(self) -> dict[x509.Certificate, str]:
        """Each with the reason. Dates are left to the renewal of each channel."""
        in_use = any(each.greeted and each.connection.certificate for each in self._channels) or any(
            session.chain or session.user_chain for session in self.sessions.values()
        )
        if not in_use or (version := self.certificates.version()) == self._trust_version:
            return {}
        self._trust_version = version
        chains = {(tuple(each.connection.chain), False) for each in self._channels if each.greeted}
        for session in self.sessions.values():
            chains |= {(tuple(session.chain), False), (tuple(session.user_chain), True)}
        refused = {}
        for chain, of_user in chains:
            try:
                if chain:
                    self.certificates.check(chain, None, vouched=of_user)
            except CertificateRefused as refusal:
                refused[chain[0]] = f"its user's certificate {refusal}" if of_user else f"its certificate {refusal}"
        return refused

    async def stop(self, patience: float) -> None:
        await self.errands.finish(patience)
        for session in list(self.sessions.values()):
            self.close_session(session)
        for channel in list(self._channels):
            channel.close(stopping=True)
        await self.errands.cancel()
        if self._sweeper:
            self._sweeper.cancel()

    def _plan_sweep(self) -> None:
        if self._sweeper is None and (self._channels or self.sessions):
            self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_EVERY, self._sweep)

    def _sweep(self) -> None:
        self._sweeper = None
        self._plan_sweep()
        now = time.monotonic()
        for session in list(self.sessions.values()):
            too_slow = not session.activated and now > session.created + LOGIN_WITHIN
            if too_slow or now - session.last_request > session.timeout:
                self.close_session(session, delete_subscriptions=False)  # another session may take them over
        for channel in list(self._channels):
            if _in_use(channel):
                channel.idle_since = now
            if now > channel.idle_since + LOGIN_WITHIN or (channel.greeted and now > channel.connection.ends_at):
                channel.close(ua.StatusCodes.BadTimeout, "the connection has no session, or its token has expired")
        self.review_rights()


def _in_use(channel: SecureChannel) -> bool:
    return any(session.activated for session in channel.sessions)
