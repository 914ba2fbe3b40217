"""The services that need no activated session: discovery, and making, activating and closing a session."""

import asyncio
import hmac
import math
import secrets
import time
from datetime import UTC, datetime
from typing import NoReturn, Protocol

from asyncua import ua
from cryptography import x509

from pipeline.auth.accounts import ANONYMOUS
from pipeline.auth.audit import audit
from pipeline.auth.chains import MAX_CHAIN, CertificateRefused, Chain
from pipeline.auth.logins import Accounts
from pipeline.auth.trust import CertificateStore
from pipeline.config.sections.opcua import OpcUaSettings
from pipeline.formats.certificates import application_uris, der, split_chain, subject
from pipeline.model.access import Identity, Role
from pipeline.opcua.asyncua_adapter.connection import POLICIES, ChannelError, decrypt_secret, is_signed_by
from pipeline.opcua.encoding.wire import EMPTY
from pipeline.opcua.limits import largest_request
from pipeline.opcua.sessions.endpoints import TRANSPORT, Endpoints
from pipeline.opcua.sessions.session import NOBODY, VIA, Request, SecureChannel, Service, Session
from pipeline.publisher.hub import Hub

_SHORTEST_TIMEOUT, _USUAL_TIMEOUT, _LONGEST_TIMEOUT = 2.0, 60.0, 3600.0
SILENT_AFTER = 10.0  # seconds without a request, after which a session gives way if the server is full
_SPARE_SESSIONS = 25  # for clients that are logging in while the server is full
_Codes = ua.StatusCodes


class _Manager(Protocol):
    hub: Hub
    sessions: dict[ua.NodeId, Session]
    certificates: CertificateStore

    @property
    def settings(self) -> OpcUaSettings: ...
    def command(self, verb: str, argument: str) -> str: ...
    def report(self, channel: SecureChannel, error: ChannelError) -> None: ...
    def session_of(self, request: Request, any_channel: bool = False) -> Session: ...
    def identity_changed(self, session: Session) -> None: ...
    def detach(self, session: Session) -> None: ...
    def close_session(self, session: Session, delete_subscriptions: bool = True) -> None: ...


class Logins:
    def __init__(self, manager: _Manager, accounts: Accounts) -> None:
        self._manager = manager
        self._accounts = accounts
        self._activating: set[Session] = set()
        self.services: dict[int, Service] = {
            ua.ObjectIds.FindServersRequest_Encoding_DefaultBinary: self._find_servers,
            ua.ObjectIds.GetEndpointsRequest_Encoding_DefaultBinary: self._get_endpoints,
            ua.ObjectIds.CreateSessionRequest_Encoding_DefaultBinary: self._create,
            ua.ObjectIds.ActivateSessionRequest_Encoding_DefaultBinary: self._activate,
            ua.ObjectIds.CloseSessionRequest_Encoding_DefaultBinary: self._close,
        }

    def current(self, identity: Identity) -> Identity | None:
        if identity is NOBODY:
            return identity
        return self._anonymous() if identity.name == ANONYMOUS else self._accounts.current(identity)

    def _anonymous(self) -> Identity | None:
        role = Role[self._manager.settings.anonymous.upper()]
        return Identity(ANONYMOUS, role, VIA) if role else None

    def _logins_offered(self) -> tuple[bool, bool]:
        """Whether anonymous, and whether with a certificate."""
        return self._anonymous() is not None, self._accounts.takes_certificates

    def _discoverable(self, request: Request) -> Endpoints:
        if not self._manager.settings.discovery:
            self._refuse(request.channel, _Codes.BadServiceUnsupported, "discovery is off", "See `opcua.discovery`")
        return request.channel.endpoints

    def _find_servers(self, request: Request) -> None:
        endpoints, params = self._discoverable(request), request.decode(ua.FindServersParameters)
        wanted = not params.ServerUris or endpoints.application_uri in params.ServerUris
        request.respond(ua.FindServersResponse(Servers=[endpoints.application(params.EndpointUrl)] * wanted))

    def _get_endpoints(self, request: Request) -> None:
        endpoints, params = self._discoverable(request), request.decode(ua.GetEndpointsParameters)
        wanted = not params.ProfileUris or TRANSPORT in params.ProfileUris
        request.reply(endpoints.encode(params.EndpointUrl, *self._logins_offered()) if wanted else EMPTY)

    def _create(self, request: Request) -> None:
        channel, manager = request.channel, self._manager
        params = request.decode(ua.CreateSessionParameters)
        self._check_client(channel, params)
        self._make_room(channel)
        asked = params.RequestedSessionTimeout / 1000
        usable = asked > 0 and math.isfinite(asked)
        timeout = min(max(asked, _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT) if usable else _USUAL_TIMEOUT
        session = Session(channel, params, timeout)
        session.note(request)
        manager.sessions[session.token] = session
        channel.sessions.add(session)
        result = ua.CreateSessionResult(
            SessionId=session.id,
            AuthenticationToken=session.token,
            RevisedSessionTimeout=timeout * 1000,
            ServerNonce=session.nonce,
            ServerCertificate=channel.endpoints.chain,
            ServerEndpoints=channel.endpoints.describe(params.EndpointUrl, *self._logins_offered()),
            MaxRequestMessageSize=largest_request(manager.hub),
        )
        if session.certificate:  # the leaf alone, or we would sign whatever a client put behind it
            result.ServerSignature = channel.connection.sign(der(session.certificate) + params.ClientNonce)
        request.respond(ua.CreateSessionResponse(Parameters=result))

    def _check_client(self, channel: SecureChannel, params: ua.CreateSessionParameters) -> None:
        certificate = channel.connection.certificate
        if certificate is None:
            if not channel.endpoints.offers_none:
                advice = "Choose SignAndEncrypt in the client, or add `none` to `opcua.security`"
                self._refuse(channel, _Codes.BadSecurityPolicyRejected, "it asked for no security", advice)
        elif split_chain(params.ClientCertificate or b"", 1) != [certificate]:
            self._refuse(channel, _Codes.BadSecurityChecksFailed, "its session and channel have different certificates")
        elif not 32 <= len(params.ClientNonce or b"") <= 128:
            self._refuse(channel, _Codes.BadNonceInvalid, "its nonce does not have 32 to 128 bytes")
        elif (uri := params.ClientDescription.ApplicationUri) not in (uris := application_uris(certificate)):
            reason = f"it calls itself {uri!r:.200}, and its certificate says {' '.join(uris)!r:.200}"
            self._refuse(channel, _Codes.BadCertificateUriInvalid, reason, "Set the application URI in the client")

    def _make_room(self, channel: SecureChannel) -> None:
        """The oldest session without a login gives way. The others do so only once the newcomer has logged in."""
        manager = self._manager
        self._gives_way(channel)
        waiting = [session for session in manager.sessions.values() if not session.activated]
        most = manager.settings.max_sessions
        if len(manager.sessions) >= most and len(waiting) >= min(most // 20 + 1, _SPARE_SESSIONS):
            manager.close_session(waiting[0])

    def _gives_way(self, channel: SecureChannel) -> Session | None:
        """None if there is room for one more login. Else one whose client has gone, or the longest silent."""
        active = [session for session in self._manager.sessions.values() if session.activated]
        if len(active) < self._manager.settings.max_sessions:
            return None
        weakest = min(active, key=lambda session: (session.channel is not None, session.last_request))
        if weakest.channel and time.monotonic() < weakest.last_request + SILENT_AFTER:
            advice = "Raise `opcua.max_sessions` if they are all wanted"
            self._refuse(channel, _Codes.BadTooManySessions, f"there are {len(active)} sessions", advice)
        return weakest

    def _displace(self, session: Session) -> None:
        channel, reason = session.channel, "the server is full, and it was silent the longest"
        session.audit("disconnect", _Codes.BadTooManySessions, reason=reason)
        self._manager.close_session(session, delete_subscriptions=False)
        if channel and not channel.sessions:
            channel.close(_Codes.BadTooManySessions, reason)

    async def _activate(self, request: Request) -> None:
        channel, connection = request.channel, request.channel.connection
        session = self._manager.session_of(request, any_channel=True)
        params = request.decode(ua.ActivateSessionParameters)
        moves = session.channel is not channel
        same_client = (session.certificate, session.security) == (
            connection.certificate,
            (connection.policy_uri, connection.mode),
        )
        if moves and not (session.activated and same_client):
            self._refuse(channel, _Codes.BadSecureChannelIdInvalid, "it asked for the session of another client")
        if moves and session.identity.name == ANONYMOUS and connection.mode == ua.MessageSecurityMode.Sign:
            self._refuse(channel, _Codes.BadSecurityModeInsufficient, "an anonymous session moves only if encrypted")
        if session.certificate and not _proves(session.certificate, channel, session, params.ClientSignature):
            self._refuse(channel, _Codes.BadApplicationSignatureInvalid, "its signature is wrong")
        if session in self._activating:  # a nonce serves once
            raise ua.UaStatusCodeError(_Codes.BadInvalidState)
        session.note(request)
        earlier = [
            task for each, task in channel.running.items() if each is not request and each.token == session.token
        ]
        self._activating.add(session)
        try:
            identity, user_chain = await self._identify(channel, session, params)
            if earlier and identity.name != session.identity.name:  # no request is run as a user who did not send it
                await asyncio.wait(earlier)
        finally:
            self._activating.discard(session)
        if session.closed or channel.closed:
            raise ua.UaStatusCodeError(_Codes.BadSessionClosed)
        if moves and identity.name != session.identity.name:
            self._refuse(channel, _Codes.BadIdentityChangeNotSupported, "it asked for the session of another user")
        if not session.activated and (weakest := self._gives_way(channel)):
            self._displace(weakest)
        session.user_chain = user_chain
        self._admit(session, channel, identity)
        request.respond(ua.ActivateSessionResponse(Parameters=ua.ActivateSessionResult(ServerNonce=session.nonce)))

    def _admit(self, session: Session, channel: SecureChannel, identity: Identity) -> None:
        if session.channel is not channel:
            self._manager.detach(session)
            session.channel, session.address = channel, channel.address
            channel.sessions.add(session)
        changed = session.activated and identity != session.identity
        session.identity, session.nonce, session.last_request = identity, secrets.token_bytes(32), time.monotonic()
        channel.accept_login()
        if not session.clock.runs:
            channel.probe_link()
        if changed:
            self._manager.identity_changed(session)

    async def _identify(
        self, channel: SecureChannel, session: Session, params: ua.ActivateSessionParameters
    ) -> tuple[Identity, Chain]:
        token = params.UserIdentityToken
        how_to_add = f"If its user has no account yet, run: {self._manager.command('user add', 'NAME --role read')}"
        if isinstance(token, ua.UserNameIdentityToken):
            password = self._password(channel, session, token)
            if identity := await self._accounts.login(token.UserName or "", password, VIA, channel.address):
                return identity, ()
            self._refuse(channel, _Codes.BadUserAccessDenied, "its user name or password is wrong", how_to_add)
        if isinstance(token, ua.X509IdentityToken):
            chain = split_chain(token.CertificateData or b"", MAX_CHAIN)
            identity = self._holder(channel, session, chain, params.UserTokenSignature)
        else:
            is_null = isinstance(token, ua.ExtensionObject) and token.TypeId.is_null()
            if not (is_null or isinstance(token, ua.AnonymousIdentityToken)):
                reason = "users log in with a password or a certificate"
                self._refuse(channel, _Codes.BadIdentityTokenInvalid, reason, how_to_add)
            chain, identity = [], self._anonymous()
            if not identity:
                self._refuse(channel, _Codes.BadIdentityTokenRejected, "anonymous login is off", how_to_add)
        audit("login", identity.name, VIA, "Good", address=channel.address)
        return identity, chain

    def _holder(self, channel: SecureChannel, session: Session, chain: Chain, signature: ua.SignatureData) -> Identity:
        if not chain:
            self._refuse(channel, _Codes.BadIdentityTokenInvalid, "its user's certificate cannot be read")
        name = f"its user's certificate ({subject(chain[0])})"
        if not (identity := self._accounts.holder_of(der(chain[0]), VIA)):
            advice = f"To add the user, run: {self._manager.command('user add', 'NAME --certificate FILE')}"
            self._refuse(channel, _Codes.BadIdentityTokenRejected, f"{name} belongs to no account", advice)
        if not _proves(chain[0], channel, session, signature):
            self._refuse(channel, _Codes.BadUserSignatureInvalid, f"it does not have the key of {name}")
        try:
            self._manager.certificates.check(chain, datetime.now(UTC), vouched=True)
        except CertificateRefused as refusal:
            self._refuse(channel, _Codes.BadIdentityTokenRejected, f"{name} {refusal}")
        return identity

    def _password(self, channel: SecureChannel, session: Session, token: ua.UserNameIdentityToken) -> str:
        secret = token.Password or b""
        if token.EncryptionAlgorithm:
            try:
                plain = decrypt_secret(channel.endpoints.key, token.EncryptionAlgorithm, secret)
            except ValueError:
                plain = b""
            body = plain[4 : 4 + int.from_bytes(plain[:4], "little")]
            secret, nonce = body[: -len(session.nonce)], body[-len(session.nonce) :]
            if not hmac.compare_digest(nonce, session.nonce):
                self._refuse(channel, _Codes.BadIdentityTokenInvalid, "its password was not encrypted for this session")
        elif channel.connection.mode != ua.MessageSecurityMode.SignAndEncrypt:
            self._refuse(channel, _Codes.BadIdentityTokenInvalid, "it sent a password in plain text")
        return secret.decode(errors="surrogateescape")

    def _close(self, request: Request) -> None:
        self._manager.close_session(
            self._manager.session_of(request), delete_subscriptions=request.body.read(1) != b"\0"
        )
        request.reply()

    def _refuse(self, channel: SecureChannel, code: int, reason: str, advice: str = "") -> NoReturn:
        self._manager.report(channel, ChannelError(code, reason, advice))
        raise ua.UaStatusCodeError(code)


def _proves(
    certificate: x509.Certificate, channel: SecureChannel, session: Session, signature: ua.SignatureData
) -> bool:
    """Whether its key signed our certificate and the session's nonce. Older clients sign our whole chain."""
    policy = channel.connection.security_policy if channel.connection.certificate else POLICIES["basic256sha256"]
    return any(
        is_signed_by(certificate, policy.AsymmetricSignatureURI, ours + session.nonce, signature.Signature)
        for ours in {channel.endpoints.certificate, channel.endpoints.chain}
    )
