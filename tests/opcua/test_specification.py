"""What the standard demands of a server's channels and sessions. `p4` is OPC 10000-4, and `p6` is OPC 10000-6.

The steps of 10000-4, 6.1.3 are in tests/auth/test_chains.py.
"""

import asyncio
import copy
import socket
import time
from contextlib import asynccontextmanager
from datetime import timedelta
from unittest import mock

import pytest
from asyncua import ua
from asyncua.common.connection import MessageChunk
from asyncua.crypto import uacrypto
from asyncua.ua.ua_binary import struct_from_binary, struct_to_binary

from pipeline.config.sections.opcua import OpcUaSettings
from pipeline.formats.certificates import alternative_names, application_uris, der, read_certificate
from pipeline.model.access import Role
from pipeline.opcua.sessions import manager
from pipeline.opcua.sessions.endpoints import Endpoints
from tests.support import pki
from tests.support.bent_client import SPEED, channel, protocol, read_request, send, session, speed
from tests.support.gateway import eventually
from tests.support.opcua_server import PASSWORD, Served, audited

CONFIG = """
opcua:
  {security: [none, basic256sha256], sign_only: true, anonymous: write, max_sessions: 4,
   certificate: own, private_key: key}
devices:
  oven: {driver: modbus, host: 127.0.0.1, tags: {speed: {address: hr0, type: int16, writable: true}}}
"""
ROOT = pki.issue("root", authority=True)
CLIENT, OTHER = pki.issue("client", ROOT), pki.issue("other", ROOT)
SERVER = pki.issue("server", pki.issue("plant", ROOT, authority=True), uri="urn:test:server")
SIGN = ua.MessageSecurityMode.Sign
ENDED = (ua.UaError, ConnectionError, AssertionError)  # the last is how asyncua takes a ServiceFault at opening
errors = ua.uaerrors


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    pki.write(directory / "own", SERVER, *SERVER.issuers)
    pki.write(directory / "key", SERVER.key)
    with Served(directory, CONFIG) as served:
        served.certificates.put("authorities", ROOT.certificate)
        served.add_user("ann", Role.WRITE)
        served.set("oven.speed", 7)
        yield served


@pytest.fixture
def served(shared):
    yield shared
    shared.do(
        lambda: [shared.server._manager.close_session(each) for each in list(shared.server._manager.sessions.values())]
    )


@pytest.fixture
def refused(caplog):
    """Ends when the server has refused a client for this reason."""

    @asynccontextmanager
    async def expect(outcome, reason=""):
        caplog.clear()
        with pytest.raises(ENDED):
            yield
        await eventually(lambda: audited(caplog, "connect"))
        assert audited(caplog, "connect")[0]["outcome"] == outcome
        assert reason in audited(caplog, "connect")[0]["reason"]

    return expect


def ours(served):
    return served.server.sessions[0].channel.connection


def theirs(client):
    return protocol(client)._connection


async def ask(client, request, kind):
    return struct_from_binary(kind, await send(client, request))


async def create(client, own=CLIENT, **fields):
    usual = {"ClientNonce": bytes(32), "ClientCertificate": der(own.certificate)}
    params = ua.CreateSessionParameters(ua.ApplicationDescription(pki.URI), **usual | fields)
    result = (await ask(client, ua.CreateSessionRequest(Parameters=params), ua.CreateSessionResponse)).Parameters
    protocol(client).authentication_token = result.AuthenticationToken
    return result


async def activate(client, nonce, token=None, signed=der(SERVER.certificate), key=CLIENT.key):  # noqa: B008
    params = ua.ActivateSessionParameters(ua.SignatureData("", uacrypto.sign_sha256(key, signed + nonce)))
    if token:
        params.UserIdentityToken = token
    return (await ask(client, ua.ActivateSessionRequest(Parameters=params), ua.ActivateSessionResponse)).Parameters


async def renew(client, **fields):
    usual = {"RequestType": ua.SecurityTokenRequestType.Renew, "SecurityMode": client.security_policy.Mode}
    params = ua.OpenSecureChannelParameters(**usual | {"ClientNonce": ua.utils.create_nonce(32)} | fields)
    return await client.uaclient.open_secure_channel(params)


def slow_history(served):
    """HistoryRead waits until the event is set."""
    go_on, users = served.do(asyncio.Event), []

    async def read(request):
        await go_on.wait()
        users.append(request.session.identity.name)
        request.respond(ua.HistoryReadResponse())

    services = {ua.ObjectIds.HistoryReadRequest_Encoding_DefaultBinary: read}
    return mock.patch.dict(served.server.services, services), go_on, users


async def begin_history(served, client):
    waiting = asyncio.create_task(send(client, ua.HistoryReadRequest()))
    await asyncio.sleep(0)
    handle, running = protocol(client)._request_handle, served.server.sessions[0].channel.running
    await eventually(lambda: handle in [request.handle for request in list(running)])
    return waiting


async def test_p4_5_5_1_discovery_shall_need_no_session_and_no_security_and_shall_ignore_the_token(served):
    async with channel(served) as client:
        protocol(client).authentication_token = ua.NodeId(b"no such session")
        assert len(await client.get_endpoints()) == 3
        assert len(await client.find_servers()) == 1


async def test_p4_5_5_1_an_administrator_shall_be_able_to_disable_discovery(served):
    served.reload(CONFIG.replace("sign_only", "discovery: false, sign_only"))
    try:
        async with session(served, own=CLIENT) as client:
            for service in client.get_endpoints, client.find_servers:
                with pytest.raises(errors.BadServiceUnsupported):
                    await service()
            assert await speed(client) == 7
    finally:
        served.reload(CONFIG)


async def test_p4_5_5_2_the_server_shall_describe_itself_by_the_uri_of_its_server_array(served):
    async with session(served) as client:
        [described] = await client.find_servers()
        assert [described.ApplicationUri] == await client.get_node(ua.ObjectIds.Server_ServerArray).read_value()
        assert await client.find_servers(["urn:another"]) == []


@pytest.mark.parametrize("listens", ["0.0.0.0", "[::]"])
@pytest.mark.parametrize("asked", [None, "", "opc.tcp://nat.example:14840"])
def test_p4_5_5_4_urls_shall_be_reachable_by_the_client(listens, asked):
    endpoints = Endpoints("x", OpcUaSettings(endpoint=f"opc.tcp://{listens}:4841"), SERVER)
    urls = {each.EndpointUrl for each in endpoints.describe(asked, False, False)}
    assert urls == {*endpoints.application(asked).DiscoveryUrls} == {asked or f"opc.tcp://{socket.gethostname()}:4841"}


async def test_p4_5_5_4_each_configuration_shall_have_an_endpoint_with_the_certificate(served):
    async with channel(served) as client:
        endpoints = await client.get_endpoints()
        assert {each.SecurityMode for each in endpoints} == {1, 2, 3}
        assert {each.ServerCertificate for each in endpoints} == {
            b"".join(map(der, (SERVER.certificate, *SERVER.issuers)))
        }
        assert (await create(client)).ServerEndpoints[0].UserIdentityTokens == endpoints[0].UserIdentityTokens


@pytest.mark.parametrize("mode", [SIGN, ua.MessageSecurityMode.SignAndEncrypt])
async def test_p4_5_6_1_a_message_that_is_not_secured_as_agreed_shall_not_be_processed(served, refused, mode):
    async with session(served, own=CLIENT, mode=mode) as client, refused("BadSecurityChecksFailed"):
        with mock.patch.object(client.security_policy.symmetric_cryptography, "signature", lambda data: bytes(32)):
            await speed(client)


async def test_p4_5_6_2_the_old_token_shall_secure_responses_until_it_expires_and_then_the_new_one(served):
    async with session(served, own=CLIENT) as client:
        old, new = ours(served).security_token.TokenId, (await renew(client)).SecurityToken.TokenId

        def token_of_a_response():
            chunk = b"".join(served.do(ours(served).encode, b"x", ua.MessageType.SecureMessage, 1))
            return int.from_bytes(chunk[12:16], "little")

        assert token_of_a_response() == old
        ours(served)._token_expiry = time.monotonic()
        assert token_of_a_response() == new != old


async def test_p4_5_6_2_a_quiet_client_reads_what_the_new_token_secures_and_may_renew_again(served):
    patch, go_on, _ = slow_history(served)
    with patch:
        async with session(served, own=CLIENT) as client:
            waiting = await begin_history(served, client)
            first = await renew(client)
            ours(served)._token_expiry = time.monotonic()
            served.do(go_on.set)
            await waiting
            assert theirs(client).security_token.TokenId == first.SecurityToken.TokenId
            second = await renew(client)
            assert second.SecurityToken.TokenId == first.SecurityToken.TokenId + 1
            assert await speed(client) == 7


async def test_p4_5_6_2_nonces_shall_be_new_and_of_the_policys_length_and_the_lifetime_above_0(served, refused):
    async with channel(served, own=CLIENT) as client:
        first, second = await renew(client), await renew(client, ClientNonce=b"a" * 32)
        assert first.ServerNonce != second.ServerNonce and len(first.ServerNonce) == 32
        assert first.SecurityToken.RevisedLifetime > 0
        async with refused("BadNonceInvalid", "used before"):
            await renew(client, ClientNonce=b"a" * 32)
    async with channel(served, own=CLIENT) as client, refused("BadNonceInvalid", "length"):
        await renew(client, ClientNonce=bytes(31))


async def test_p4_5_6_2_the_oldest_unused_channel_shall_be_closed_and_n_plus_1_shall_fit(served, monkeypatch):
    monkeypatch.setattr(manager, "_SPARE_CHANNELS", 1)
    await eventually(lambda: not served.server._manager._channels)
    async with session(served) as first, channel(served) as unused, session(served), session(served), session(served):
        assert await unused.get_endpoints()
        async with channel(served) as newest:
            assert await newest.get_endpoints()
            assert await speed(first) == 7
            with pytest.raises(ENDED):
                await unused.get_endpoints()


async def test_p4_5_6_3_a_request_to_close_shall_be_signed(served, caplog):
    async with channel(served, own=CLIENT) as client:
        with mock.patch.object(client.security_policy.symmetric_cryptography, "signature", lambda data: bytes(32)):
            await client.close_secure_channel()
        await eventually(lambda: audited(caplog, "connect"))


async def test_p4_5_7_2_the_signature_shall_cover_the_leaf_alone(served):
    async with channel(served, own=CLIENT) as client:
        result = await create(client, ClientCertificate=der(CLIENT.certificate) + der(ROOT.certificate) + b"sign this")
        uacrypto.verify_sha256(
            SERVER.certificate, der(CLIENT.certificate) + bytes(32), result.ServerSignature.Signature
        )
        assert result.ServerSignature.Algorithm == client.security_policy.AsymmetricSignatureURI


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"ClientNonce": bytes(31)}, errors.BadNonceInvalid),
        ({"ClientNonce": bytes(129)}, errors.BadNonceInvalid),
        ({"ClientCertificate": der(OTHER.certificate)}, errors.BadSecurityChecksFailed),
    ],
)
async def test_p4_5_7_2_the_nonce_and_the_certificate_shall_be_checked(served, fields, error):
    async with channel(served, own=CLIENT) as client:
        with pytest.raises(error):
            await create(client, **fields)


async def test_p4_5_7_2_the_application_uri_shall_match_the_certificate(served):
    own = pki.issue("client", ROOT, uri="urn:another")
    async with channel(served, own=own) as client:
        with pytest.raises(errors.BadCertificateUriInvalid):
            await create(client, own)


async def test_p4_5_7_2_without_security_the_certificate_shall_be_ignored_and_nothing_signed(served):
    async with channel(served) as client:
        assert not (await create(client, ClientCertificate=b"none")).ServerSignature.Signature


async def test_p4_5_7_2_a_session_shall_get_a_name_a_timeout_a_nonce_and_a_token_of_its_own(served):
    async with channel(served) as client:
        first, second = await create(client), await create(client)
        assert first.AuthenticationToken != second.AuthenticationToken and first.ServerNonce != second.ServerNonce
        assert first.RevisedSessionTimeout > 0 and len(first.ServerNonce) == 32
        assert not first.ServerSoftwareCertificates
        assert all(each.name for each in served.server._manager.sessions.values())


async def test_p4_5_7_2_the_oldest_session_that_is_not_activated_shall_be_closed(served):
    async with channel(served) as client:
        tokens = [(await create(client)).AuthenticationToken for _ in range(5)]
        assert list(served.server._manager.sessions) == tokens[1:]


async def test_p4_5_7_2_a_silent_session_shall_be_ended(served):
    async with channel(served) as client:
        await activate(client, (await create(client, RequestedSessionTimeout=1)).ServerNonce)
        await eventually(lambda: not served.server.sessions)


async def test_p4_5_7_3_a_request_before_activation_shall_close_the_session(served):
    async with channel(served) as client:
        await create(client)
        with pytest.raises(errors.BadSessionNotActivated):
            await speed(client)
        assert not served.server._manager.sessions


async def test_p4_5_7_3_the_client_shall_prove_its_key_over_the_leaf_or_the_chain_with_each_new_nonce(served):
    async with channel(served, own=CLIENT) as client:
        created = await create(client)
        with pytest.raises(errors.BadApplicationSignatureInvalid):
            await activate(client, created.ServerNonce, key=ROOT.key)
        first = await activate(client, created.ServerNonce)
        with pytest.raises(errors.BadApplicationSignatureInvalid):
            await activate(client, created.ServerNonce)
        await activate(client, first.ServerNonce, signed=created.ServerCertificate)
        assert served.server.sessions[0].identity.name == "anonymous"  # as a null token shall be taken


async def test_p4_5_7_3_the_first_activation_and_5_7_4_an_early_close_shall_come_by_the_same_channel(served):
    async with channel(served, own=CLIENT) as first, channel(served, own=CLIENT) as second:
        created = await create(first)
        protocol(second).authentication_token = created.AuthenticationToken
        for attempt in activate(second, created.ServerNonce), send(second, ua.CloseSessionRequest()):
            with pytest.raises(errors.BadSecureChannelIdInvalid):
                await attempt


async def test_p4_5_7_3_a_session_shall_move_only_with_its_certificate_and_user_and_leave_the_old_channel(served):
    ann = ua.UserNameIdentityToken("", "ann", PASSWORD.encode())
    async with (
        channel(served, own=CLIENT) as first,
        channel(served, own=CLIENT) as second,
        channel(served, own=OTHER) as other,
    ):
        created = await create(first)
        nonce = (await activate(first, created.ServerNonce, ann)).ServerNonce
        protocol(second).authentication_token = protocol(other).authentication_token = created.AuthenticationToken
        with pytest.raises(errors.BadSecureChannelIdInvalid):
            await activate(other, nonce, ann)
        with pytest.raises(errors.BadIdentityChangeNotSupported):
            await activate(second, nonce)
        await activate(second, nonce, ann)
        with pytest.raises(errors.BadSecureChannelIdInvalid):
            await speed(first)
        assert await speed(second) == 7


async def test_p4_5_7_3_an_anonymous_session_shall_not_move_to_a_channel_that_only_signs(served):
    async with channel(served, own=CLIENT, mode=SIGN) as first, channel(served, own=CLIENT, mode=SIGN) as second:
        created = await create(first)
        nonce = (await activate(first, created.ServerNonce)).ServerNonce
        protocol(second).authentication_token = created.AuthenticationToken
        with pytest.raises(errors.BadSecurityModeInsufficient):
            await activate(second, nonce)


async def test_p4_5_7_3_a_change_of_user_shall_review_monitored_items_and_takes_over_no_request(served):
    patch, go_on, users = slow_history(served)
    with patch, mock.patch.object(served.server.subscriptions, "identity_changed") as review:
        async with session(served) as client:
            waiting = await begin_history(served, client)
            change = asyncio.create_task(client.activate_session("ann", PASSWORD))
            assert not (await asyncio.wait([change], timeout=1))[0]
            served.do(go_on.set)
            await asyncio.gather(waiting, change)
            assert (users, review.call_count) == (["anonymous"], 1)


async def test_p4_5_7_4_outstanding_requests_shall_fail_and_5_7_5_be_cancelled(served):
    patch, go_on, _ = slow_history(served)
    with patch:
        async with session(served) as client:
            waiting = await begin_history(served, client)
            cancel = ua.CancelRequest(Parameters=ua.CancelParameters(protocol(client)._request_handle))
            assert (await ask(client, cancel, ua.CancelResponse)).Parameters.CancelCount == 1
            with pytest.raises(errors.BadRequestCancelledByClient):
                await waiting
            waiting = await begin_history(served, client)
            await send(client, ua.CloseSessionRequest())
            with pytest.raises(errors.BadSessionClosed):
                await waiting
    served.do(go_on.set)


async def test_p4_5_7_5_a_waiting_publish_shall_be_cancelled(served):
    async with session(served) as client:
        slow = ua.CreateSubscriptionParameters(RequestedPublishingInterval=600_000, PublishingEnabled=True)
        await send(client, ua.CreateSubscriptionRequest(Parameters=slow))
        waiting = asyncio.create_task(send(client, ua.PublishRequest()))
        await asyncio.sleep(0)
        cancel = ua.CancelRequest(Parameters=ua.CancelParameters(protocol(client)._request_handle))
        assert (await ask(client, cancel, ua.CancelResponse)).Parameters.CancelCount == 1
        with pytest.raises(errors.BadRequestCancelledByClient):
            await waiting


def test_p4_6_1_2_a_certificate_shall_be_there_with_its_host_organization_name_and_uri(tmp_path):
    with Served(tmp_path, "opcua: {}") as served:
        made = read_certificate(served.certificates.own_path)
    assert made.subject.rfc4514_string() == "O=Ringway,CN=Ringway line1"
    assert socket.gethostname().lower() in {name.value for name in alternative_names(made)}
    assert len(application_uris(made)) == 1


async def test_p4_6_1_3_and_6_1_4_a_stranger_shall_be_refused_and_not_told_why(served, caplog):
    with pytest.raises(errors.BadSecurityChecksFailed) as refusal:
        async with channel(served, own=pki.issue("stranger", days=(-9, -1))):
            pass
    assert audited(caplog, "connect")[0]["outcome"] == "BadCertificateUntrusted"
    told = [each.getMessage() for each in caplog.records if each.name.startswith("asyncua")]
    assert "see the server" in str(told) and "trusted" not in f"{told} {refusal.value}"


async def test_p4_6_1_7_the_certificate_shall_be_verified_at_each_renewal(served, refused):
    async with session(served, own=CLIENT) as client:
        await renew(client)
        with mock.patch.object(manager, "datetime") as clock:
            clock.now.return_value = CLIENT.certificate.not_valid_after_utc + timedelta(seconds=1)
            async with refused("BadCertificateTimeInvalid"):
                await renew(client)


async def test_p6_6_7_2_an_unknown_channel_shall_be_an_error(served, refused):
    async with session(served) as client, refused("BadTcpSecureChannelUnknown"):
        theirs(client).security_token.ChannelId += 1
        await speed(client)


@pytest.mark.parametrize("token", [0, 99])
async def test_p6_6_7_2_an_unknown_token_shall_be_an_error(served, refused, token):
    async with session(served) as client, refused("BadSecureChannelTokenUnknown"):
        theirs(client).security_token.TokenId = token
        await speed(client)


@pytest.mark.parametrize("step", [-1, 1])
async def test_p6_6_7_2_sequence_numbers_shall_rise_by_exactly_one(served, refused, step):
    async with session(served, own=CLIENT) as client, refused("BadSequenceNumberInvalid"):
        theirs(client)._sequence_number += step
        await speed(client)


async def test_p6_6_7_2_sequence_numbers_shall_wrap_to_below_1024(served):
    async with session(served, own=CLIENT) as client:
        for side in ours(served), theirs(client):
            side._sequence_number = side._peer_sequence_number = 2**32 - 2
        assert [await speed(client) for _ in range(3)] == [7] * 3
        assert ours(served)._sequence_number == 2


async def test_p6_6_7_2_the_chain_shall_be_cut_to_fit_one_chunk(served):
    async with session(served, own=CLIENT):
        connection = copy.copy(ours(served))
        connection._limits = copy.copy(connection._limits)
        sent = []
        for size in 8192, 4000:
            connection._limits.max_send_buffer = size
            connection.select_policy(connection.policy_uri, None)
            sent.append(len(connection.security_policy.host_certificate_chain))
        assert sent == [2, 1]


async def test_p6_6_7_3_an_aborted_message_shall_be_ignored_and_the_channel_stay_open(served):
    async with session(served, own=CLIENT) as client:
        connection, abort = theirs(client), struct_to_binary(ua.ErrorMessage(ua.StatusCode(ua.StatusCodes.Bad), ""))
        for kind, body in (ua.ChunkType.Intermediate, b"begun"), (ua.ChunkType.Abort, abort):
            chunk = MessageChunk(client.security_policy.symmetric_cryptography, body, chunk_type=kind)
            connection._sequence_number += 1
            chunk.SequenceHeader = ua.SequenceHeader(connection._sequence_number, 99)
            chunk.MessageHeader.ChannelId = connection.security_token.ChannelId
            chunk.SecurityHeader.TokenId = connection.security_token.TokenId
            protocol(client).transport.write(chunk.to_binary())
        assert await speed(client) == 7


async def test_p6_6_7_3_the_chunks_of_a_message_shall_be_sent_in_sequence(served):
    async with session(served, own=CLIENT) as client:
        asked = [ask(client, read_request(SPEED, count), ua.ReadResponse) for count in (30_000, 1)]
        assert [len(each.Results) for each in await asyncio.gather(*asked)] == [30_000, 1]


async def test_p6_6_7_4_the_protocol_versions_shall_agree_and_a_service_fault_says_so(served, refused):
    async with session(served) as client:
        its = served.server.sessions[0].channel
        with mock.patch.object(its, "send", wraps=its.send) as spy:
            async with refused("BadProtocolVersionUnsupported"):
                await renew(client, ClientProtocolVersion=1)
        assert struct_from_binary(ua.ServiceFault, ua.utils.Buffer(spy.call_args.args[1])).TypeId.Identifier == 397


async def test_p6_6_7_4_the_old_token_shall_be_taken_until_the_new_one_is_used(served, refused):
    async with session(served) as client:
        old = theirs(client).security_token
        await renew(client)
        new, theirs(client).next_security_token = theirs(client).next_security_token, ua.ChannelSecurityToken()
        assert await speed(client) == 7
        theirs(client).security_token = new
        assert await speed(client) == 7
        theirs(client).security_token = old
        async with refused("BadSecureChannelTokenUnknown"):
            await speed(client)


async def test_p6_6_7_4_the_old_keys_shall_not_be_taken_under_the_new_token(served, refused):
    async with session(served, own=CLIENT, mode=SIGN) as client:
        crypto = client.security_policy.symmetric_cryptography
        old = crypto.Signer
        await renew(client)
        assert await speed(client) == 7
        crypto.Signer = old
        async with refused("BadSecurityChecksFailed"):
            await speed(client)


async def test_p6_6_7_4_an_expired_token_shall_be_refused_even_without_security(served, refused):
    async with session(served) as client, refused("BadSecureChannelTokenUnknown"):
        ours(served)._token_ends_at = time.monotonic()
        await speed(client)


async def test_p6_6_7_4_a_renewal_shall_have_the_same_certificate(served, refused):
    async with session(served, own=CLIENT) as client, refused("BadSecurityChecksFailed", "another certificate"):
        client.security_policy.host_certificate = der(OTHER.certificate)  # which has the same key
        await renew(client)


async def test_p6_6_7_6_a_renewal_shall_have_the_same_policy_and_mode(served, refused):
    async with session(served, own=CLIENT) as client, refused("BadSecureChannelIdInvalid"):
        client.security_policy.URI = "http://opcfoundation.org/UA/SecurityPolicy#None"
        await renew(client)
    async with channel(served, own=CLIENT) as client, refused("BadSecurityModeRejected"):
        await renew(client, SecurityMode=SIGN)


@pytest.mark.parametrize(
    ("field", "value", "outcome"),
    [
        ("peer_certificate", None, "BadCertificateInvalid"),
        ("peer_certificate", der(OTHER.certificate), "BadCertificateInvalid"),
        ("host_certificate", None, "BadCertificateInvalid"),
        ("URI", "http://opcfoundation.org/UA/SecurityPolicy#Basic128Rsa15", "BadSecurityPolicyRejected"),
    ],
    ids=["no thumbprint", "another thumbprint", "no certificate", "another policy"],
)
async def test_p6_6_7_6_the_security_header_shall_be_verified(served, refused, field, value, outcome):
    async with refused(outcome), channel(served, own=CLIENT, bend=lambda c: setattr(c.security_policy, field, value)):
        pass


def test_p4_5_5_4_endpoints_follow_each_client_s_url_and_the_logins_on_offer():
    endpoints = Endpoints("x", OpcUaSettings(), SERVER)
    for asked in [(None, True, False), ("opc.tcp://tür:1", True, False), ("opc.tcp://a:2", False, True)]:
        whole = ua.ua_binary.struct_to_binary(ua.GetEndpointsResponse(Endpoints=endpoints.describe(*asked)))
        assert endpoints.encode(*asked) == whole[28:]  # after the type and the header
