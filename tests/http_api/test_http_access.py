"""Who gets in, from where, and what they then see."""

import socket
import ssl
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from pipeline.auth.logins import Accounts
from pipeline.commands.refusal import Refusal
from pipeline.model.access import Role
from pipeline.runtime.state_files import LOGINS_FILE
from pipeline.web.logins import IDLE_LIMIT, Logins
from tests.support.gateway import PATIENCE, wait_until
from tests.support.http_api import PASSWORD, add_user, basic, plant
from tests.support.messaging import certificate

ANN = {"ann": (Role.WRITE, ())}


def log_in(gateway, user, **options):
    answer = gateway.client(**options).ask("POST", "/api/session", {"user": user, "password": PASSWORD})
    assert answer.body["user"] == user
    assert "HttpOnly" in answer.headers["Set-Cookie"] and "SameSite=Strict" in answer.headers["Set-Cookie"]
    return gateway.client(Cookie=answer.headers["Set-Cookie"].partition(";")[0], **options), answer


def test_all_but_the_login_needs_an_account(gateway, ann):
    for path, operations in ann.get("/api/openapi.json")["paths"].items():
        for method in operations.keys() - ({"post", "delete"} if path == "/api/session" else set()):
            answer = gateway.client().ask(method.upper(), path.replace("{name}", "oven.setpoint"))
            assert (answer.status, answer.headers["WWW-Authenticate"][:5]) == (401, "Basic"), path
    for header in (basic("ann", "wrong"), "Basic !", "Bearer x", "Basic /w=="):
        assert gateway.client(Authorization=header).ask("GET", "/api/tags").status == 401
    from_a_script = gateway.client().ask("GET", "/api/session", headers={"Sec-Fetch-Mode": "cors"})
    assert "Basic" not in from_a_script.headers["WWW-Authenticate"]


def test_repeated_requests_are_one_login_in_the_audit_log(gateway):
    for _ in range(5):
        gateway.client("bob").get("/api/session")
    assert gateway.client("bob").write("oven.setpoint", 1).refusal == (403, "denied")
    wait_until(lambda: "write user=bob via=http outcome=BadUserAccessDenied" in gateway.log())
    assert gateway.log().count("login user=bob via=http outcome=Good") == 1


def test_a_limited_user_sees_only_their_own(gateway):
    cat = gateway.client("cat")
    for path in ("tags/oven.temp", "tags/oven.nothing", "tags/hall/oven/temp", "history/oven.temp", "trend/oven.temp"):
        assert cat.ask("GET", f"/api/{path}").status == 403
    assert cat.ask("GET", "/api/history.csv?tag=belt.temp&tag=oven.temp").status == 403
    assert cat.ask("GET", "/api/log").status == 403
    assert cat.write("oven.setpoint", 1).status == 403
    with cat.events("tag=belt.temp&tag=hall/oven/temp&overview=true") as events:
        assert [row["value"] for row in next(events)["values"]] == [21.5, None]
        overview = next(event["overview"] for event in events if "overview" in event)
    for seen in (overview, *(cat.get(f"/api/{path}") for path in ("tags", "tree", "devices", "overview"))):
        assert "belt" in str(seen) and "oven" not in str(seen) and "dead" not in str(seen)
    for action in ("read", "subscribe"):
        line = f"{action} user=cat via=http outcome=BadUserAccessDenied"
        assert wait_until(lambda line=line: gateway.log().count(line)) == 1


def test_a_malformed_change_is_audited_and_a_typo_is_no_denial(gateway):
    add_user(gateway.state_dir, "eve", Role.WRITE, ("belt.*",))
    eve = gateway.client("eve")
    assert [eve.ask("GET", f"/api/tags/{name}").status for name in ("nope", "hall/oven/temp")] == [403, 403]
    assert eve.ask("POST", "/api/read", b"{").status == eve.ask("POST", "/api/write", b"{").status == 400
    wait_until(lambda: 'command user=eve via=http outcome=malformed path="/api/write"' in gateway.log())
    assert gateway.log().count("command user=eve") == 1
    assert 'read user=eve via=http outcome=BadUserAccessDenied count=1 tags=["oven.temp"]' in gateway.log()


def test_a_login_ends_with_a_logout_or_a_change_of_the_account(gateway):
    add_user(gateway.state_dir, "dan", Role.WRITE)
    for logs_out in (True, False):
        page, _ = log_in(gateway, "dan")
        assert page.write("oven.setpoint", 5).status == 200
        with page.events("tag=oven.temp") as events:
            next(events)
            if logs_out:
                assert page.ask("DELETE", "/api/session").status == 204
            else:
                add_user(gateway.state_dir, "dan", Role.READ)
            list(events)
        assert page.ask("GET", "/api/session").status == 401


def restart_publisher(gateway):
    old = gateway.child("publisher")
    old.kill()
    wait_until(lambda: not old.is_running() and gateway.state()["ready"])
    wait_until(lambda: gateway.client().ask("GET", "/api/session").status == 401)


def test_a_login_outlasts_the_publisher_but_a_logout_and_a_resent_write_do_not_come_back(tmp_path):
    with plant(tmp_path, memory={"line.count": {"type": "int16", "writable": True}}) as gateway:
        (kept, _), (left, _), (changed, _) = (log_in(gateway, user) for user in ("ann", "ann", "bob"))
        assert kept.write("line.count", 7, {"Idempotency-Key": "one"}).status == 200
        assert left.ask("DELETE", "/api/session").status == 204
        add_user(gateway.state_dir, "bob", Role.WRITE)
        stored = gateway.state_dir / LOGINS_FILE
        assert kept.headers["Cookie"].partition("=")[2][:20] not in stored.read_text()
        restart_publisher(gateway)

        assert [each.ask("GET", "/api/session").status for each in (kept, left, changed)] == [200, 401, 401]
        assert gateway.client("ann").write("line.count", 8).status == 200
        assert kept.write("line.count", 7, {"Idempotency-Key": "one"}).refusal == (409, "restarted")
        assert kept.get("/api/tags/line.count")["value"] == 8
        kept.headers["Cookie"] = kept.ask("GET", "/api/session").headers["Set-Cookie"].partition(";")[0]
        assert kept.write("line.count", 9).status == 200


async def test_stored_logins_end_when_idle_damaged_or_not_writable(tmp_path, monkeypatch):
    add_user(tmp_path, "ann", Role.READ)

    async def started():
        logins = Logins(Accounts(tmp_path), 1, tmp_path)
        await logins.start()
        return logins

    async def log_in_anew():
        token, _ = await (await started()).begin("ann", PASSWORD, "")
        request = SimpleNamespace(headers={}, cookies={"ringway-1": token})
        logins = await started()
        assert (await logins.identify(request, "")).identity.name == "ann"
        await logins.stop(PATIENCE)
        return request

    async def has_ended(request):
        with pytest.raises(Refusal, match="log in"):
            await (await started()).identify(request, "")

    request, later = await log_in_anew(), time.time() + IDLE_LIMIT + 1
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        await has_ended(request)

    (tmp_path / LOGINS_FILE).write_text('{"format": 1, "logins": {"a": 3')
    await has_ended(request)

    request = await log_in_anew()
    monkeypatch.setattr("pipeline.web.login_file.replace_file", Mock(side_effect=OSError("the disk is full")))
    await (await started()).end(request, "")
    await has_ended(request)


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "http://other.example"}, "foreign_origin"),
        ({"Origin": "http://127.0.0.1:1"}, "foreign_origin"),
        ({"Origin": "null"}, "foreign_origin"),
        ({"Sec-Fetch-Site": "cross-site"}, "foreign_origin"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "foreign_host"),
        ({"Host": "localhost.other.example"}, "foreign_host"),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, None),
        ({"Host": "[::1]:1"}, None),
        ({"Host": "GW.example.com", "Origin": "https://gw.example.com"}, None),
        ({"Origin": "https://gw.example.com"}, None),
    ],
)
def test_other_sites_are_kept_out(gateway, ann, headers, code):
    gateway.device.hr[1] = 0
    answer = ann.write("oven.setpoint", 7, headers)
    assert (answer.refusal, gateway.device.hr[1]) == ((403, code), 0) if code else gateway.device.hr[1] == 7
    assert gateway.client().ask("GET", "/healthz", headers=headers).status == 200


def test_the_page_may_load_nothing_foreign(gateway):
    page = gateway.client().ask("GET", "/")
    assert (page.status, page.headers.get_content_type()) == (200, "text/html")
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'self'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert gateway.client().ask("GET", "/../server.py").status == 404


def test_parked_connections_keep_nobody_out(gateway, ann):
    with ExitStack() as stack:
        for opening in [b"GET /api/ta"] * 220 + [b""] * 150:
            stack.enter_context(socket.create_connection(("127.0.0.1", gateway.http))).sendall(opening)
        assert gateway.client().get("/healthz") == "ok\n"
        wait_until(lambda: ann.ask("GET", "/api/tags/oven.temp").status == 200)


def own_address():
    addresses = (each for group in psutil.net_if_addrs().values() for each in group if each.family == socket.AF_INET)
    return next(each.address for each in addresses if not each.address.startswith("127."))


def test_without_tls_the_network_gets_only_metrics_and_they_cost_no_framework(tmp_path):
    def has_framework():
        return any("aiohttp" in mapped.path for mapped in gateway.child("publisher").memory_maps())

    with plant(tmp_path, {"host": "0.0.0.0"}, ANN) as gateway:
        afar = gateway.client("ann", host=own_address())
        assert "ringway_device_up" in afar.get("/metrics") and afar.get("/readyz") == "ok\n"
        assert afar.ask("GET", "/").refusal == afar.write("oven.setpoint", 1).refusal == (403, "needs_tls")
        assert not has_framework()
        assert gateway.client("ann").get("/api/jobs") == {"jobs": [], "total": 0, "next": None}
        assert has_framework()


def test_tls_shares_the_port_with_plain_metrics(tmp_path):
    cert, key = certificate(tmp_path, "gateway", own_address())
    with plant(tmp_path, {"host": "0.0.0.0", "cert_file": cert, "key_file": key}, ANN) as gateway:
        secure = {"host": own_address(), "tls": ssl.create_default_context(cafile=cert)}
        with pytest.raises(ssl.SSLCertVerificationError):
            gateway.client(host=own_address(), tls=ssl.create_default_context()).get("/")
        page, login = log_in(gateway, "ann", **secure)
        assert "Secure" in login.headers["Set-Cookie"]
        assert page.write("oven.setpoint", 3, {"Origin": f"https://{own_address()}:{gateway.http}"}).status == 200
        with page.events("tag=oven.temp") as events:
            assert next(events)["values"][0]["value"] == 21.5
        for client in (gateway.client(**secure), gateway.client(host=own_address())):
            assert "ringway_device_up" in client.get("/metrics")
        assert "https://" in gateway.client("ann", host=own_address()).ask("GET", "/api/tags").body["error"]["message"]
