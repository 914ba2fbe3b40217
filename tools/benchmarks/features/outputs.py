"""Outputs: their start, a Sparkplug host's commands, and an outage."""

from tests.support.gateway import wait_until
from tests.support.messaging import Peer
from tests.support.sparkplug_host import command
from tests.support.sparkplug_rules import BOOLEAN, REBIRTH
from tools.benchmarks.calls.stopwatch import Stopwatch
from tools.benchmarks.features.brewery import Brewery

_UINT16 = 6  # Sparkplug's number for the type


def run(plant: Brewery, watch: Stopwatch) -> None:
    def delivered() -> bool:
        outputs = plant.gateway.state().get("outputs", ())
        return len(outputs) == len(plant.far_ends) and all(
            each["connected"] and not each["backlog"] for each in outputs
        )

    plant.config["outputs"] = plant.far_ends
    plant.gateway.configure(plant.config)
    with watch("`reload` adds four outputs, and they send every tag"):
        plant.reload()
        wait_until(delivered, 300)
        plant.settle()
    with Peer(plant.broker.port, "spBv1.0/brewery/#") as host:
        _sparkplug(plant, watch, host)
    plant.broker.stop()
    plant.client().ask("POST", "/api/write", {"values": dict.fromkeys(plant.valve_tags(10_000), 2)})
    with watch("MQTT and Sparkplug reconnect, and send 10,000 changes that waited"):
        plant.broker.start()
        wait_until(delivered, 300)


def _sparkplug(plant: Brewery, watch: Stopwatch, host: Peer) -> None:
    def ask(name: str, topic: str, metrics: list[dict], answer: str, count: int = 1) -> None:
        host.heard.clear()
        with watch(f"Sparkplug {name}"), host.arrived:
            host.client.publish(f"spBv1.0/brewery/{topic}", command(*metrics))
            assert host.arrived.wait_for(lambda: sum(answer in each.topic for each in host.heard) >= count, 120)

    rebirth = {"name": REBIRTH, "datatype": BOOLEAN, "boolean_value": True}
    ask("rebirth", "NCMD/cellars", [rebirth], "/DBIRTH/", len(plant.tanks))
    tank, dose = plant.tanks[-1], {"name": "Cmd/Dose", "datatype": _UINT16, "int_value": 9}
    ask("write of one metric", f"DCMD/cellars/{tank}", [dose], f"/DDATA/cellars/{tank}")
