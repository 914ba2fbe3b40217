"""Each endpoint of a real gateway, as a script would use it."""

import csv
import io
from urllib.parse import quote

import aiohttp
import numpy as np
import pytest

from pipeline.formats.samples import Samples
from pipeline.model import status
from pipeline.model.access import Role
from pipeline.model.types import DataType
from pipeline.web.endpoints.history import _page, _trend
from tests.support.gateway import Gateway, free_port, wait_until
from tests.support.http_api import Client, add_user


def names(page):
    return [tag["tag"] for tag in page["tags"]]


def test_a_tag_is_read_by_name_or_alias(ann):
    tag = ann.get("/api/tags/oven.temp")
    assert tag.items() >= {"value": 21.5, "status": 0, "unit": "°C", "writable": False, "device": "oven"}.items()
    for alias in ("hall/oven/temp", "hall%2Foven%2Ftemp"):
        assert ann.get(f"/api/tags/{alias}") == tag | {"tag": "hall/oven/temp"}
    assert ann.ask("GET", "/api/tags/oven.nothing").refusal == (404, "not_found")
    read = ann.ask("POST", "/api/read", {"tags": ["oven.double", "nothing"]}).body["values"]
    assert [(row["value"], row["status"]) for row in read] == [(43, 0), (None, status.BAD_NODE_ID_UNKNOWN)]


def test_a_bad_tag_says_why(ann):
    wait_until(lambda: "dead is down" in ann.get("/api/tags/dead.a.b")["cause"])
    assert names(ann.get("/api/tags?bad=true")) == ["dead.a.b"]
    devices = {device["name"]: device for device in ann.get("/api/devices")["devices"]}
    assert (devices["oven"]["bad"], devices["dead"]["bad"]) == (0, 1)
    assert "dead is down" in devices["dead"]["bad_cause"]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("match=*.temp", ["oven.temp", "belt.temp"]),
        ("match=hall/*", ["oven.temp"]),
        ("search=SPEED+belt", ["belt.speed"]),
        ("search=chamber", ["oven.temp"]),
        ("search=total&device=belt", ["belt.total"]),
        ("history=true", ["oven.temp", "oven.speed"]),
        ("search=nothing", []),
    ],
)
def test_search(ann, query, found):
    assert names(ann.get(f"/api/tags?{query}")) == found


def test_pages_hold_each_tag_once(ann):
    whole, paged, offset = ann.get("/api/tags"), [], 0
    while offset is not None:
        page = ann.get(f"/api/tags?limit=4&offset={offset}")
        paged, offset = paged + names(page), page["next"]
    assert paged == names(whole) and len(set(paged)) == whole["total"] > 8


def walk(client, path=""):
    offset = 0
    while offset is not None:
        page = client.get(f"/api/tree?path={quote(path)}&limit=2&offset={offset}")
        yield from names(page)
        for folder in page["folders"]:
            yield from walk(client, folder["path"])
        offset = page["next"]


def test_the_tree_reaches_the_tags_of_devices_with_dots_in_their_names(tmp_path):
    keys = {"driver": "modbus", "host": "127.0.0.1", "enabled": False, "tags": {"zone.open": "co0", "on/off": "co1"}}
    devices = {"Hall.Oven": keys | {"calculated": {"shut": {"expression": "not zone.open"}}}, "Hall.B.Press": keys}
    gateway = Gateway(tmp_path, {"devices": devices, "http": {"port": (port := free_port())}})
    add_user(gateway.state_dir, "bob", Role.READ)
    with gateway:
        bob = Client(port, "bob")
        assert [folder["label"] for folder in bob.get("/api/tree")["folders"]] == ["Hall"]
        assert sorted(walk(bob)) == sorted(names(bob.get("/api/tags")))


def test_the_tree_reaches_every_tag_and_alias(ann):
    assert sorted(walk(ann)) == sorted([*names(ann.get("/api/tags")), "hall/oven/temp"])
    assert ann.ask("GET", "/api/tree?path=oven.nothing").status == 404


def test_a_write_is_200_only_if_the_device_confirmed_it(gateway, ann):
    written = ann.write("oven.setpoint", 71)
    assert (written.status, written.body["outcome"], gateway.device.hr[1]) == (200, "confirmed", 71)
    assert ann.write("oven.total", str(2**64 - 1)).status == 200
    wait_until(lambda: ann.get("/api/tags/oven.total")["value"] == str(2**64 - 1))
    for tag, value, refusal in [
        ("oven.setpoint", "71", (409, "wrong_type")),
        ("oven.setpoint", 2**20, (409, "out_of_range")),
        ("oven.temp", 1, (409, "not_writable")),
        ("oven.nothing", 1, (404, "not_found")),
        ("dead.a.b", 1, (503, "unavailable")),
    ]:
        answer = ann.write(tag, value)
        assert (answer.refusal, answer.body["outcome"]) == (refusal, "refused")
    assert "out of its range (int16" in ann.write("oven.setpoint", 2**20).body["error"]["message"]
    several = ann.ask("POST", "/api/write", {"values": {"oven.setpoint": 72, "oven.temp": 1}})
    assert (several.status, [row["outcome"] for row in several.body["results"]]) == (409, ["confirmed", "refused"])
    wait_until(lambda: 'write user=ann via=http outcome=Good tags=[["oven.setpoint","71"]]' in gateway.log())


@pytest.mark.parametrize(
    "body", [b"", b"71", b"{", b'{"value": NaN}', b'{"value": 1, "vaule": 2}', b"[" * 5000, b'{"value": "\xff"}']
)
def test_a_malformed_body_is_refused(ann, body):
    assert ann.ask("PUT", "/api/tags/oven.setpoint", body).refusal == (400, "malformed")


def test_a_large_body_is_refused_unread(ann):
    assert ann.ask("PUT", "/api/tags/oven.setpoint", b"", {"Content-Length": str(2**21)}).refusal == (413, "too_large")


def test_events_carry_what_changed_and_beat_meanwhile(gateway, ann):
    with ann.events("tag=belt.setpoint&tag=oven.temp&tag=dead.a.b&tag=nothing&overview=true") as events:
        first = next(events)
        assert [row.get("quality") for row in first["values"]] == [None, None, "BadNoCommunication", "BadNodeIdUnknown"]
        assert next(event for event in events if not event["values"])["time"] > first["time"]
        gateway.device.hr[1] = 1234
        [changed] = next(event["values"] for event in events if event["values"])
        assert (changed["tag"], changed["value"]) == ("belt.setpoint", 1234)
        assert next(event["overview"] for event in events if "overview" in event)["bad_tags"] == 1


async def test_a_websocket_changes_what_it_watches(ann):
    async def next_with(key):
        while not (message := await socket.receive_json()).get(key):
            pass
        return message[key]

    async with (
        aiohttp.ClientSession(headers=ann.headers) as session,
        session.ws_connect(f"http://127.0.0.1:{ann.port}/api/live") as socket,
    ):
        for tag in ("oven.temp", "hall/oven/temp"):
            await socket.send_json({"tags": [tag]})
            assert [(row["tag"], row["value"]) for row in await next_with("values")] == [(tag, 21.5)]
        await socket.send_json({"tags": ["x"] * 1001})
        assert (await next_with("error"))["code"] == "malformed"


def test_alarms_are_acknowledged_and_shelved(gateway, ann):
    gateway.device.hr[0] = 1500
    [alarm] = wait_until(lambda: ann.get("/api/alarms")["alarms"])
    assert gateway.client("cat").get("/api/alarms")["alarms"] == []
    assert gateway.client("cat").get("/api/overview")["alarms"]["active"] == 0
    assert gateway.client("bob").ask("POST", "/api/alarms/hot/acknowledge").refusal == (403, "denied")
    assert ann.ask("POST", "/api/alarms/hot/acknowledge", {"event_id": "0" * 32}).status == 409
    seen = ann.ask("POST", "/api/alarms/hot/acknowledge", {"event_id": alarm["event_id"], "comment": "seen"})
    assert seen.body["alarm"].items() >= {"acknowledged": True, "user": "ann", "comment": "seen"}.items()
    assert ann.ask("POST", "/api/alarms/hot/shelve", {"seconds": 600}).body["alarm"]["shelving"] == "timed"
    wait_until(lambda: ann.get("/api/overview")["alarms"]["shelved"] == 1)
    assert ann.ask("POST", "/api/alarms/hot/unshelve").status == 200
    assert ann.ask("POST", "/api/alarms/cold/unshelve").status == 404
    gateway.device.hr[0] = 215
    wait_until(lambda: not ann.get("/api/alarms")["alarms"])


def test_a_job_shows_its_step(gateway, ann):
    order = {"order": {"id": "a/1", "work_master": "bake"}, "start": True}
    assert gateway.client("bob").ask("POST", "/api/jobs", order).status == 403
    wait_until(lambda: ann.ask("POST", "/api/jobs", order).status == 200)
    wait_until(lambda: [job["steps"] for job in ann.get("/api/jobs?state=Running")["jobs"]] == [["heat"]])
    assert ann.ask("POST", "/api/jobs/a%2F1/abort", {"comment": "enough"}).status == 200
    wait_until(lambda: ann.get("/api/jobs/a%2F1")["job"]["state"] == "Aborted")
    assert ann.ask("POST", "/api/jobs/a%2F1/start").refusal == (409, "wrong_state")


def test_history_as_pages_as_a_trend_and_as_csv(gateway, ann):
    written = [0.1, 99.7, -3.3, 0.7]
    for value in written:
        assert ann.write("oven.speed", value).status == 200
        wait_until(lambda value=value: ann.get("/api/tags/oven.speed")["value"] == value)
    page = ann.get("/api/history/oven.speed?limit=2")
    stored = page["values"]
    while page["cursor"]:
        stored += (page := ann.get(f"/api/history/oven.speed?limit=2&cursor={page['cursor']}"))["values"]
    assert [row["value"] for row in stored][-4:] == written
    trend = ann.get("/api/trend/oven.speed?points=1")
    assert (trend["min"], trend["max"], trend["last"]) == ([-3.3], [99.7], [0.7])
    future = ann.get("/api/trend/oven.speed?start=2100-01-01T00:00:00+01:00&end=2100-01-02T00:00:00Z&points=2")
    assert future["max"] == [None, None]
    rows = list(csv.DictReader(io.StringIO(ann.get("/api/history.csv?tag=oven.speed&tag=hall/oven/temp"))))
    assert [float(row["value"]) for row in rows if row["tag"] == "oven.speed"][-4:] == written
    assert ann.ask("GET", "/api/trend/oven._status.last_error").refusal == (409, "wrong_type")
    assert "zone" in ann.ask("GET", "/api/trend/oven.speed?start=2026-01-01").body["error"]["message"]


def test_a_csv_takes_patterns_and_every_name_of_a_tag(gateway, ann):
    def tags(query):
        return {row["tag"] for row in csv.DictReader(io.StringIO(ann.get(f"/api/history.csv?{query}")))}

    assert tags("tag=hall/oven/*") == {"hall/oven/temp"}
    assert tags("tag=*") == {"oven.temp", "oven.speed"}
    assert tags("tag=hall/oven/temp&tag=oven.temp") == {"hall/oven/temp", "oven.temp"}
    assert ann.ask("GET", "/api/history.csv?tag=mill.*").refusal == (404, "not_found")
    assert gateway.client("cat").ask("GET", "/api/history.csv?tag=*").refusal == (404, "not_found")


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("history.csv?" + "&".join(["tag=oven.temp"] * 180), "tag: 180 are given, and the limit is 100"),
        ("history.csv", "tag: is missing"),
        ("history/oven.temp?limit=0", "limit: must be 1 or more"),
        ("history/oven.temp?limit=99999", "limit: must be 10,000 or less"),
        ("history/oven.temp?limit=few", "limit: must be a whole number"),
        ("history/oven.temp?limits=1", "limits: is not a known key"),
        ("history/oven.temp?cursor=x", "cursor: does not have the right form"),
        ("history/oven.temp?start=noon", "start: a time needs"),
    ],
    ids=range(8),
)
def test_a_wrong_query_is_refused_in_plain_words(ann, query, words):
    assert ann.ask("GET", f"/api/{query}").body["error"]["message"].startswith(words)


class Stored:
    """A reader of history that holds these times and values. None is Bad."""

    def __init__(self, pairs, whole_until=0):
        self.whole_until, self.samples = whole_until, Samples.blank([time for time, _ in pairs])
        self.samples.rows["type"] = DataType.FLOAT64
        self.samples.rows["bits"] = np.array([value or 0 for _, value in pairs], float).view(np.uint64)
        self.samples.rows["status"] = [status.BAD * (value is None) for _, value in pairs]

    def values(self, name, low, high):
        wanted = self.samples[(self.samples.time >= low) & (self.samples.time <= high)]
        return (wanted[start : start + 2] for start in range(0, len(wanted), 2))

    holding = values


def test_a_trend_keeps_spikes_and_gaps_and_ends_with_what_is_known():
    pairs = [(0, 1), (12, 9), (13, 1), (22, None), (23, 2), (35, None), (55, 3)]
    assert _trend("tag", 0, 80, 8, False, Stored(pairs, whole_until=65)) == {
        "min": [1, 1, 1, 2, None, 3, 3, None],
        "max": [1, 9, 2, 2, None, 3, 3, None],
        "last": [1, 1, 2, None, None, 3, 3, None],
        "gaps": [2, 3],
    }


@pytest.mark.parametrize("limit", [1, 2, 3, 7])
def test_pages_of_history_part_values_of_one_time(limit):
    reader, pages = Stored([(time, at + 1) for at, time in enumerate([1, 5, 5, 5, 5, 5, 6])]), []
    cursor = None
    while cursor or not pages:
        samples, cursor = _page("tag", 0, 10, cursor, limit, reader)
        pages += samples.batch().values()
    assert pages == [1, 2, 3, 4, 5, 6, 7]


def test_the_log(ann):
    assert any("is running" in record["message"] for record in ann.get("/api/log")["log"])


def test_a_reload_is_followed(gateway, ann):
    with gateway.client("cat").events("tag=moving") as events:
        assert next(events)["values"][0]["quality"] == "BadNodeIdUnknown"
        for target, value in (("belt.temp", 21.5), ("oven.temp", None)):
            gateway.configure(gateway.config | {"aliases": gateway.config["aliases"] | {"moving": target}})
            assert gateway.command("reload").returncode == 0
            assert names(ann.get("/api/tags?search=moving")) == [target]
            assert next(event["values"] for event in events if event["values"])[0]["value"] == value
