"""One device's place on a line."""

from collections.abc import Callable
from dataclasses import dataclass

from workers.modbus.framing import Checks
from workers.modbus.settings import ModbusSettings
from workers.modbus.turns import Record


@dataclass(eq=False)
class Station(Record):
    settings: ModbusSettings
    checks: Checks
    on_closed: Callable[[str], None]
    on_lost: Callable[[str], None]
    dead: bool = False  # it has used up its attempts, joined again, and not answered since
    slowest: float = 0.0  # of its recent replies, in seconds
    device: str = ""  # its name in a trace
