"""Memory tags, links, tags that count, and the actions on alarms."""

import socket
from typing import Any

import msgpack

from tests.support.gateway import wait_until
from tools.benchmarks.calls.stopwatch import Stopwatch
from tools.benchmarks.features.brewery import SETTINGS, TRIP, Brewery
from tools.benchmarks.features.http_api import Api


def run(plant: Brewery, watch: Stopwatch) -> None:
    api, client = Api(plant, watch), plant.client()

    def all_show(names: list[str], value: object) -> None:
        """Asks for the last one alone until that has it, so as to add little to the work."""

        def show(some: list[str]) -> bool:
            return all(one["value"] == value for one in client.ask("POST", "/api/read", {"tags": some}).body["values"])

        wait_until(lambda: show(names[-1:]) and show(names))

    beers = [f"{tank}.Recipe.Beer" for tank in plant.tanks]
    api.ask("write of a memory tag", "PUT", f"/api/tags/{beers[0]}", {"value": "Pale"})
    api.ask("write of 400 memory tags", "POST", "/api/write", {"values": dict.fromkeys(beers, "Stout")})
    targets = [f"{tank}.Valve[{number}].Cfg.Limit" for tank in plant.tanks for number in range(SETTINGS)]
    for name, count, value in (("A link follows its", 1, 5), ("4,000 links follow their", len(targets), 6)):
        with watch(f"{name} memory tag"):
            client.ask("POST", "/api/write", {"values": dict.fromkeys(plant.settings()[-count:], value)})
            all_show(targets[-count:], value)
    counters = [f"{tank}.Shift.Trips" for tank in plant.tanks]
    with watch("400 tags count, and 400 alarms rise"):
        plant.cellars[0].hr[TRIP] = 1
        all_show(counters, 1)
    with watch("400 counts are reset"):
        client.write("yard.order", 1)
        all_show(counters, 0)
    _alarms(plant, watch, api)


def _alarms(plant: Brewery, watch: Stopwatch, api: Api) -> None:
    first, second = (f"{tank}.tripped" for tank in plant.tanks[:2])
    assert api.get("alarms", "/api/alarms")["total"] == len(plant.tanks)
    assert api.get("alarms, 1,000 with those at rest", "/api/alarms", all="true", limit=1000)["alarms"]
    for action, body in (("acknowledge", {}), ("shelve", {"seconds": 600}), ("unshelve", {})):
        api.ask(f"{action} an alarm", "POST", f"/api/alarms/{first}/{action}", body)
    with socket.create_connection(("127.0.0.1", plant.rpc_port)) as connection:
        replies = msgpack.Unpacker(connection.makefile("rb", 0))

        def call(method: str, *parameters: object) -> Any:
            with watch(f"RPC {method}"):
                connection.sendall(msgpack.packb([0, 1, method, parameters]))
                _, _, error, result = next(replies)
            assert not error, error
            return result

        assert call("alarm.list") and call("alarm.acknowledge", second)
