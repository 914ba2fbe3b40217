"""What the server offers, and the discovery services that tell clients of it."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from asyncua import ua
from asyncua.ua.ua_binary import Primitives, struct_to_binary

from pipeline.config.sections.opcua import OpcUaSettings
from pipeline.formats.certificates import Credentials, application_uris, der
from pipeline.opcua.asyncua_adapter.connection import POLICIES, policy_factory
from pipeline.opcua.encoding.wire import INT32

PRODUCT_URI = "urn:ringway"
TRANSPORT = "http://opcfoundation.org/UA-Profile/Transport/uatcp-uasc-uabinary"
_Mode = ua.MessageSecurityMode


class Endpoints:
    def __init__(self, name: str, settings: OpcUaSettings, credentials: Credentials) -> None:
        self.key = credentials.key
        self.certificate = der(credentials.certificate)
        self.chain = b"".join(map(der, (credentials.certificate, *credentials.issuers)))
        self.application_uri = application_uris(credentials.certificate)[0]
        self.offers_none = "none" in settings.security
        self._name = name
        self._tails: dict[tuple[bool, bool], list[bytes]] = {}
        self._url = settings.endpoint
        if settings.host in ("0.0.0.0", "::"):  # no client can connect to that
            self._url = urlsplit(self._url)._replace(netloc=f"{socket.gethostname()}:{settings.port}").geturl()
        modes = [_Mode.SignAndEncrypt, _Mode.Sign] if settings.sign_only else [_Mode.SignAndEncrypt]
        secured = [policy for policy in POLICIES if policy in settings.security and policy != "none"]
        self._offers: list[tuple[str, ua.MessageSecurityMode]] = [
            (policy, mode) for mode in modes for policy in secured
        ]
        self.policies = [policy_factory(policy, mode, credentials) for policy, mode in self._offers]
        if self.offers_none:
            self._offers.append(("none", _Mode.None_))

    def application(self, asked_url: str | None) -> ua.ApplicationDescription:
        return ua.ApplicationDescription(
            ApplicationUri=self.application_uri,
            ProductUri=PRODUCT_URI,
            ApplicationName=ua.LocalizedText(f"Ringway {self._name}"),
            ApplicationType=ua.ApplicationType.Server,
            DiscoveryUrls=[self._url_for(asked_url)],
        )

    def describe(self, asked_url: str | None, anonymous: bool, certificates: bool) -> list[ua.EndpointDescription]:
        return [
            ua.EndpointDescription(
                EndpointUrl=self._url_for(asked_url),
                Server=self.application(asked_url),
                ServerCertificate=self.chain,
                SecurityMode=mode,
                SecurityPolicyUri=POLICIES[policy].URI,
                UserIdentityTokens=_tokens(policy, anonymous, certificates),
                TransportProfileUri=TRANSPORT,
                SecurityLevel=10 * (mode - _Mode.None_) + list(POLICIES).index(policy),
            )
            for policy, mode in self._offers
        ]

    def encode(self, asked_url: str | None, anonymous: bool, certificates: bool) -> bytes:
        """What `describe` gives. Only the first two fields of each depend on the URL, so the others are kept."""
        server = self.application(asked_url)
        head = bytes(Primitives.String.pack(server.DiscoveryUrls[0]) + struct_to_binary(server))
        if (tails := self._tails.get((anonymous, certificates))) is None:
            tails = [struct_to_binary(each)[len(head) :] for each in self.describe(asked_url, anonymous, certificates)]
            self._tails[anonymous, certificates] = tails
        return INT32.pack(len(tails)) + b"".join(head + tail for tail in tails)

    def _url_for(self, asked_url: str | None) -> str:
        """With the host and port by which the client came, so that 0.0.0.0, NAT and containers all work."""
        with suppress(ValueError):
            if 0 < len(netloc := urlsplit(asked_url or "").netloc) < 300:
                return urlsplit(self._url)._replace(netloc=netloc).geturl()
        return self._url


def _tokens(policy: str, anonymous: bool, certificates: bool) -> list[ua.UserTokenPolicy]:
    # A password is encrypted even where the channel is not.
    uri = POLICIES["basic256sha256" if policy == "none" else policy].URI
    tokens = [ua.UserTokenPolicy(f"username_{policy}", ua.UserTokenType.UserName, SecurityPolicyUri=uri)]
    if certificates:
        tokens.append(ua.UserTokenPolicy(f"certificate_{policy}", ua.UserTokenType.Certificate, SecurityPolicyUri=uri))
    return [ua.UserTokenPolicy("anonymous", ua.UserTokenType.Anonymous), *tokens] if anonymous else tokens
