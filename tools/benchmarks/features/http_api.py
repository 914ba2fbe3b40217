"""The routes of the HTTP API, and its live socket. Writes of memory tags and alarms are in `logic`."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import uvloop

from tests.support.http_api import PASSWORD, basic
from tools.benchmarks.calls.stopwatch import Stopwatch
from tools.benchmarks.features.brewery import DAY, FLOW, Brewery


class Api:
    def __init__(self, plant: Brewery, watch: Stopwatch, user: str = "brewer") -> None:
        self._client, self._watch = plant.client(user), watch

    def ask(self, name: str, method: str, path: str, body: object = None, /, **query: object) -> Any:
        with self._watch(f"HTTP {name}"):
            answer = self._client.ask(method, f"{quote(path)}?{urlencode(query, doseq=True)}", body)
        assert answer.status < 300, answer.body
        return answer.body

    def get(self, name: str, path: str, /, **query: object) -> Any:
        return self.ask(name, "GET", path, **query)


def run(plant: Brewery, watch: Stopwatch) -> None:
    api = Api(plant, watch)
    assert api.get("first request, which loads the server", "/api/session")["user"] == "brewer"
    api.ask("login", "POST", "/api/session", {"user": "brewer", "password": PASSWORD})
    assert api.get("the page", "/") and api.get("OpenAPI document", "/api/openapi.json")["paths"]
    for path in ("overview", "devices", "outputs", "log"):
        assert api.get(path, f"/api/{path}")
    _finding(plant, api)
    _limited(Api(plant, watch, "visitor"))
    _values(plant, api)
    uvloop.run(_live(plant, watch))
    _history(plant, api)
    job = api.ask("store a job", "POST", "/api/jobs", {"order": {"id": "brew", "work_master": "only"}})
    assert job and api.ask("start a job", "POST", "/api/jobs/brew/start")
    assert api.get("one job", "/api/jobs/brew") and api.get("jobs", "/api/jobs")["jobs"]


def _finding(plant: Brewery, api: Api) -> None:
    tank = plant.tanks[-1]
    assert api.get("tree, the top, at first", "/api/tree")["folders"]
    assert api.get("tree, a device", "/api/tree", path=tank)["folders"]
    assert api.get("tree, a folder of aliases", "/api/tree", path="brewery/cellar0")["folders"]
    for name, query in (
        ("a page of 1,000", {"limit": plant.share(1000)}),
        ("by pattern", {"match": "*.Sts.Strokes"}),
        ("by three words", {"search": "tank1 position manifold"}),
        ("by device", {"device": tank}),
        ("with history", {"history": "true"}),
    ):
        assert api.get(f"tags, {name}", "/api/tags", **query)["tags"]
    assert not api.get("tags, the Bad ones", "/api/tags", bad="true")["tags"]


def _limited(api: Api) -> None:
    assert api.get("overview of a limited user, at first", "/api/overview")["devices"]
    assert api.get("tree of a limited user, at first", "/api/tree")["folders"]


def _values(plant: Brewery, api: Api) -> None:
    one, names = f"/api/tags/{plant.tanks[0]}.Cmd.Dose", plant.valve_tags(10_000)
    assert api.get("read of one tag", one)["status"] == 0
    assert len(api.ask("read of 10,000", "POST", "/api/read", {"tags": names})["values"]) == len(names)
    api.ask("write of one tag", "PUT", one, {"value": 7})
    api.ask("write of 10,000, to every device", "POST", "/api/write", {"values": dict.fromkeys(names, 1)})


async def _live(plant: Brewery, watch: Stopwatch) -> None:
    names, url = plant.valve_tags(2000), f"http://127.0.0.1:{plant.http_port}/api/live"
    with watch("HTTP live events of 100 tags"), plant.client().events(urlencode({"tag": names[:100]}, True)) as events:
        assert len(next(events)["values"]) == len(names[:100])
    async with aiohttp.ClientSession(headers={"Authorization": basic("brewer")}) as session:
        with watch("HTTP live socket opens"):
            socket = await session.ws_connect(url)
            await socket.receive()
        for name, tags, overview in (
            ("1,000 tags", names[::2], False),
            ("others, and the overview", names[1::2], True),
        ):
            with watch(f"HTTP live socket, {name}"):
                await socket.send_json({"tags": tags, "overview": overview})
                while len(json.loads((await socket.receive()).data)["values"]) < len(tags):
                    pass
        await socket.close()


def _history(plant: Brewery, api: Api) -> None:
    def since(seconds: int) -> str:
        return (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat()

    days, jackets = plant.share(3 * DAY), [f"{tank}.Jacket.Temp" for tank in plant.tanks[: plant.share(100)]]
    page = api.get("history, a page of 10,000", f"/api/history/{FLOW}", start=since(DAY), limit=plant.share(10_000))
    assert page["cursor"]
    assert any(api.get("trend of 3 days of a 1 s tag", f"/api/trend/{FLOW}", start=since(days))["max"])
    assert any(api.get("trend of 3 days of a 1 min tag", f"/api/trend/{jackets[0]}", start=since(days))["max"])
    assert api.get("CSV of 3 days of a 1 s tag", "/api/history.csv", tag=FLOW, start=since(days)).count("\n") > days / 2
    table = api.get("CSV of a day of 100 tags", "/api/history.csv", tag=jackets, start=since(DAY))
    assert table.count("\n") > 1000 * len(jackets)
