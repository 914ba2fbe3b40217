"""asyncua's chunking and cryptography for one secure channel, with the checks that it leaves out.

Left alone, it takes any client certificate, a nonce of any length, a second Issue or another mode on an open channel,
messages before the channel is open, a request to open that was meant for another server, tokens and keys that have
expired, and 64 KB to decrypt with RSA.
"""

import hashlib
import itertools
import math
import secrets
import struct
import time
from collections.abc import Callable, Sequence

from asyncua import ua
from asyncua.common.connection import MessageChunk, SecureConnection, TransportLimits
from asyncua.crypto import security_policies, uacrypto
from asyncua.crypto.security_policies import SecurityPolicyFactory, SecurityPolicyNone
from asyncua.ua.ua_binary import header_from_binary, struct_from_binary
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

from pipeline.auth.chains import MAX_CHAIN, Chain
from pipeline.formats.certificates import Credentials, der, split_chain
from pipeline.opcua.asyncua_adapter.decoding import BoundedBuffer

POLICIES = {
    "none": SecurityPolicyNone,
    "basic256sha256": security_policies.SecurityPolicyBasic256Sha256,
    "aes128_sha256_rsaoaep": security_policies.SecurityPolicyAes128Sha256RsaOaep,
    "aes256_sha256_rsapss": security_policies.SecurityPolicyAes256Sha256RsaPss,
}
_DECRYPTERS = {
    security_policies.SecurityPolicyBasic256Sha256.AsymmetricEncryptionURI: uacrypto.decrypt_rsa_oaep,
    security_policies.SecurityPolicyAes256Sha256RsaPss.AsymmetricEncryptionURI: uacrypto.decrypt_rsa_oaep_sha256,
}
_VERIFIERS = {
    security_policies.SecurityPolicyBasic256Sha256.AsymmetricSignatureURI: uacrypto.verify_sha256,
    security_policies.SecurityPolicyAes256Sha256RsaPss.AsymmetricSignatureURI: uacrypto.verify_pss_sha256,
}
_MAX_RSA_BYTES = 4096
_OPENING_WITHOUT_CHAIN = 2048  # bytes, at most, of a response that opens a channel, apart from certificates
_SHORTEST_OVERLAP = 10.0  # seconds for which an expired token is still taken, or a quarter of its life if that is more
_HEADERS = struct.Struct("<4s5I")  # type, size, channel, token, sequence number, request
_NEVER_ENCRYPTED = 16  # bytes of those, up to the token
_CLEAR_HEADERS, _SEQUENCE_HEADER = struct.Struct("<3xc4xII"), struct.Struct("<II")
_channel_ids = itertools.count(secrets.randbelow(2**30) + 1)  # the spec wants others after a restart


class ChannelError(Exception):
    """Ends the connection. `advice` is only logged, and so is `cause`, the true status behind `code`."""

    def __init__(self, code: int, reason: str, advice: str = "", cause: str = "") -> None:
        super().__init__(reason)
        self.cause = cause or ua.StatusCode(code).name
        self.code = code
        self.advice = advice


def policy_factory(name: str, mode: ua.MessageSecurityMode, own: Credentials) -> SecurityPolicyFactory:
    return SecurityPolicyFactory(POLICIES[name], mode, own.certificate, own.key, certificate_chain=own.issuers)


def is_signed_by(certificate: x509.Certificate, algorithm: str, data: bytes, signature: bytes | None) -> bool:
    try:
        _VERIFIERS[algorithm](certificate, data, signature or b"")
    except (InvalidSignature, KeyError):
        return False
    return True


def decrypt_secret(key: RSAPrivateKey, algorithm: str, secret: bytes) -> bytes:
    """Raises ValueError."""
    if algorithm not in _DECRYPTERS or len(secret) > _MAX_RSA_BYTES:
        raise ValueError("not an encryption that the server offers")
    decrypt, block = _DECRYPTERS[algorithm], key.key_size // 8
    return b"".join(decrypt(key, secret[start : start + block]) for start in range(0, len(secret), block))


class SecureConversation(SecureConnection):  # type: ignore[misc]
    _sequence_number: int
    _peer_sequence_number: int | None

    def __init__(
        self,
        policies: Sequence[SecurityPolicyFactory],
        limits: TransportLimits,
        check_certificate: Callable[[Chain], None],
    ) -> None:
        super().__init__(SecurityPolicyNone(), limits)
        self.set_policy_factories(list(policies))
        self._check_certificate = check_certificate
        self.certificate: x509.Certificate | None = None  # the client's; None on a channel without security
        self.chain: Chain = ()  # that, and the authorities that came with it
        self._payload = 0
        self.ends_at = math.inf  # when its last token is no longer taken
        self._token_ends_at = self._token_expiry = self._next_expiry = math.inf

    @property
    def mode(self) -> ua.MessageSecurityMode:
        return self.security_policy.Mode

    @property
    def policy_uri(self) -> str:
        return str(self.security_policy.URI)

    @property
    def partial_size(self) -> int:
        """The bytes so far of a request whose last chunk has not come."""
        return int(self._incoming_size)

    def drop_partial(self) -> None:
        self._drop_incoming_parts()

    def limit_requests(self, size: int) -> None:
        self._limits.max_message_size = size
        self._limits.max_chunk_count = 2 * size // self._limits.max_recv_buffer + 2

    def chunk_payload(self) -> int:
        """Once the channel is open. Its policy and mode never change after that."""
        if not self._payload:
            crypto = self.security_policy.symmetric_cryptography
            self._payload = MessageChunk.max_body_size(crypto, self._limits.max_send_buffer)
        return self._payload

    def receive(self, chunk: bytes) -> tuple[int, bytes] | None:
        """Take one chunk. The last of a message gives the request id and the body."""
        if chunk.startswith(b"OPN"):
            reader = BoundedBuffer(chunk)
            header = header_from_binary(reader)
            self._check_opening(header, reader.copy())
            message = self.receive_from_header_and_body(header, reader)
        else:
            mark, plain = self._unwrap(chunk)
            (number, request_id), body = _SEQUENCE_HEADER.unpack_from(plain), plain[_SEQUENCE_HEADER.size :]
            whole = mark == b"F" and not self._incoming_parts and len(body) <= self._limits.max_message_size
            if whole and number - 1 == self._peer_sequence_number:  # as most are, and there is nothing to put together
                self._peer_sequence_number = number
                return request_id, body
            part = MessageChunk(self.security_policy.symmetric_cryptography, body, chunk_type=mark)
            part.MessageHeader.packet_size, part.MessageHeader.ChannelId = len(chunk), self.security_token.ChannelId
            part.SequenceHeader.SequenceNumber, part.SequenceHeader.RequestId = number, request_id
            message = self._receive(part)
        return None if message is None else (message.request_id(), bytes(message.body()))

    def _unwrap(self, chunk: bytes) -> tuple[bytes, bytes]:
        """Its type, and what was encrypted. asyncua's decoder takes longer over the headers than most services do."""
        if not self.is_open():
            raise ChannelError(ua.StatusCodes.BadTcpSecureChannelUnknown, "no secure channel is open")
        if len(chunk) < _NEVER_ENCRYPTED:
            raise ua.UaStatusCodeError(ua.StatusCodes.BadDecodingError)
        mark, channel_id, token_id = _CLEAR_HEADERS.unpack_from(chunk)
        if channel_id != self.security_token.ChannelId:
            raise ChannelError(ua.StatusCodes.BadTcpSecureChannelUnknown, "its message is for another channel")
        self._check_token(token_id)
        crypto = self.security_policy.symmetric_cryptography
        plain = crypto.decrypt(chunk[_NEVER_ENCRYPTED:])
        if signature_size := crypto.vsignature_size():
            plain, signature = plain[:-signature_size], plain[-signature_size:]
            crypto.verify(chunk[:_NEVER_ENCRYPTED] + plain, signature)
        return mark, crypto.remove_padding(plain)

    def encode(
        self, message: bytes | memoryview, kind: ua.MessageType, request_id: int, more: bool = False
    ) -> list[bytes | memoryview]:
        """A message, or a part with `more` to follow, as the pieces of its chunks. Some may be views of it."""
        if kind != ua.MessageType.SecureMessage:
            return [bytes(self.message_to_binary(bytes(message), kind, request_id))]
        parts: list[bytes | memoryview] = []
        payload, token = self.chunk_payload(), self._sending_token()
        crypto = self.security_policy.symmetric_cryptography
        for start in range(0, len(message), payload):
            body = memoryview(message)[start : start + payload]
            self._sequence_number = self._sequence_number % (2**32 - 1) + 1
            mark = b"MSGC" if more or start + payload < len(message) else b"MSGF"
            numbers = token.ChannelId, token.TokenId, self._sequence_number, request_id
            if not self.certificate:
                parts += _HEADERS.pack(mark, _HEADERS.size + len(body), *numbers), body
                continue
            padding = crypto.padding(_HEADERS.size - _NEVER_ENCRYPTED + len(body))
            signed, signature_size = _HEADERS.size + len(body) + len(padding), crypto.signature_size()
            headers = _HEADERS.pack(mark, signed + signature_size, *numbers)
            whole = memoryview(bytearray().join((headers, body, padding, bytes(signature_size))))
            whole[signed:] = crypto.signature(whole[:signed])
            parts += whole[:_NEVER_ENCRYPTED], crypto.encrypt(whole[_NEVER_ENCRYPTED:])
        return parts

    def issue(self, params: ua.OpenSecureChannelParameters) -> ua.OpenSecureChannelResult:
        if not self.is_open() and params.RequestType == ua.SecurityTokenRequestType.Renew:
            raise ChannelError(ua.StatusCodes.BadTcpSecureChannelUnknown, "there is no such channel to renew")
        if self.is_open() != (params.RequestType == ua.SecurityTokenRequestType.Renew):
            raise ChannelError(ua.StatusCodes.BadRequestTypeInvalid, "a channel is issued once, and then renewed")
        if params.SecurityMode != self.mode:
            if self.is_open() or not any(p.matches(self.policy_uri, params.SecurityMode) for p in self._policies):
                reason = f"the security mode {params.SecurityMode.name} is not offered"
                advice = "Choose SignAndEncrypt in the client, or set `opcua.sign_only`"
                raise ChannelError(ua.StatusCodes.BadSecurityModeRejected, reason, advice)
            self.select_policy(self.policy_uri, self.security_policy.peer_certificate, params.SecurityMode)
        if self.certificate and len(params.ClientNonce or b"") != self.security_policy.secure_channel_nonce_length:
            raise ChannelError(ua.StatusCodes.BadNonceInvalid, "the nonce has the wrong length")
        if self.certificate and params.ClientNonce == self.remote_nonce:
            raise ChannelError(ua.StatusCodes.BadNonceInvalid, "the nonce was used before")
        if self.next_security_token.TokenId:  # a quiet client renews again without having used the last token
            self.revolve_tokens()
        renews, lifetime = self.is_open(), params.RequestedLifetime / 1000
        self._next_expiry = time.monotonic() + lifetime
        self.ends_at = self._next_expiry + max(lifetime / 4, _SHORTEST_OVERLAP)
        if not renews:
            self._token_expiry, self._token_ends_at = self._next_expiry, self.ends_at
        return self.open(params, self)

    def revolve_tokens(self) -> None:
        super().revolve_tokens()
        self._token_expiry, self._token_ends_at = self._next_expiry, self.ends_at
        crypto = self.security_policy.symmetric_cryptography
        crypto.Prev_Verifier = crypto.Prev_Decryptor = None  # nothing is taken under the old keys

    def select_policy(
        self, uri: str, peer_certificate: bytes | None, mode: ua.MessageSecurityMode | None = None
    ) -> None:
        """With the certificate that was checked, and with as much of our chain as fits into one chunk."""
        super().select_policy(uri, self.certificate and der(self.certificate), mode)
        if self.certificate:
            policy = self.security_policy
            room = self._limits.max_send_buffer - _OPENING_WITHOUT_CHAIN - len(policy.host_certificate)
            while policy.host_certificate_chain and sum(map(len, policy.host_certificate_chain)) > room:
                policy.host_certificate_chain.pop()

    def _sending_token(self) -> ua.ChannelSecurityToken:
        """The old one until it expires, or until the client uses the new one."""
        if not self.next_security_token.TokenId or time.monotonic() < self._token_expiry:
            return self.security_token
        self.security_policy.make_local_symmetric_key(self.remote_nonce, self.local_nonce)
        return self.next_security_token

    def _check_token(self, token_id: int) -> None:
        if token_id and token_id == self.next_security_token.TokenId:
            self.revolve_tokens()
        if token_id != self.security_token.TokenId or time.monotonic() > self._token_ends_at:
            raise ChannelError(ua.StatusCodes.BadSecureChannelTokenUnknown, "its token is unknown or has expired")

    def _check_incoming_chunk(self, chunk: MessageChunk) -> None:
        try:
            super()._check_incoming_chunk(chunk)
        except ua.UaError:
            code, reason = ua.StatusCodes.BadSecurityChecksFailed, "its chunks are repeated or out of order"
            raise ChannelError(code, reason, cause="BadSequenceNumberInvalid") from None

    def get_new_channel_id(self) -> int:
        return next(_channel_ids)

    def sign(self, data: bytes) -> ua.SignatureData:
        policy = self.security_policy
        return ua.SignatureData(policy.AsymmetricSignatureURI, policy.asymmetric_cryptography.signature(data))

    def _check_opening(self, header: ua.Header, reader: BoundedBuffer) -> None:
        security = struct_from_binary(ua.AsymmetricAlgorithmHeader, reader)
        uri = security.SecurityPolicyURI
        if header.ChunkType != ua.ChunkType.Single or len(reader) > _MAX_RSA_BYTES:
            raise ChannelError(ua.StatusCodes.BadTcpMessageTooLarge, "the request to open a channel is too large")
        if self.partial_size:
            raise ChannelError(ua.StatusCodes.BadTcpMessageTypeInvalid, "it began a message within another")
        if self.is_open() and (uri != self.policy_uri or header.ChannelId != self.security_token.ChannelId):
            raise ChannelError(ua.StatusCodes.BadSecureChannelIdInvalid, "the renewal is for another channel")
        if uri == SecurityPolicyNone.URI:  # that one is always taken, since clients need it to find the others
            return
        if not (offer := next((policy for policy in self._policies if policy.matches(uri)), None)):
            reason = f"the security policy {str(uri).rpartition('#')[2][:60]!r} is not offered"
            raise ChannelError(ua.StatusCodes.BadSecurityPolicyRejected, reason, "See `opcua.security`")
        failed, chain = (
            ua.StatusCodes.BadSecurityChecksFailed,
            split_chain(security.SenderCertificate or b"", MAX_CHAIN),
        )
        if not chain:
            raise ChannelError(failed, "its certificate cannot be read", cause="BadCertificateInvalid")
        if self.is_open() and chain[0] != self.certificate:
            raise ChannelError(failed, "it renews the channel with another certificate")
        own = [der(each) for each in (offer.certificate, *offer.certificate_chain)]
        # Some clients take the thumbprint of the whole chain that we gave them.
        if security.ReceiverCertificateThumbPrint not in [
            hashlib.sha1(each).digest() for each in (own[0], b"".join(own))
        ]:
            advice = "If the client has stored an older certificate of this server, remove that"
            raise ChannelError(ua.StatusCodes.BadCertificateInvalid, "it expects another server certificate", advice)
        self._check_certificate(chain)
        self.certificate, self.chain = chain[0], chain
