"""The top level of the config file, apart from `devices`, `templates` and `aliases`, which compile to tags."""

from collections.abc import Iterable, Mapping

from pydantic import Field

from pipeline.config.sections.alarms import AlarmSettings
from pipeline.config.sections.calculated import CalculatedSettings
from pipeline.config.sections.history import HistorySettings
from pipeline.config.sections.jobs import JobsSettings
from pipeline.config.sections.links import LinkEntry
from pipeline.config.sections.memory import MemorySettings
from pipeline.config.sections.messaging import MqttSettings, RpcSettings
from pipeline.config.sections.observe import HttpSettings, LogSettings, TelemetrySettings
from pipeline.config.sections.opcua import OpcUaSettings
from pipeline.config.sections.schedules import ScheduleSettings, schedule_mistakes
from pipeline.config.sections.spool import SpoolSettings
from pipeline.model.output import OutputSettings
from pipeline.model.settings import ConfigPath, Mistake, Settings, Size
from pipeline.model.tag import Tag

COMPILED_KEYS = {
    "devices": "The devices, by name.",
    "templates": "Device keys that like machines share, by name.",
    "aliases": "Further names for tags, such as `plant/oven/temp: oven.temp`. Each `/` makes a folder.",
}
RULE_SECTIONS = ("alarms", "calculated")  # with entries by the thousand, which a reload takes over where it can


class GatewaySettings(Settings):
    name: str = Field(
        pattern=r"^[\w.@-]+$",
        max_length=64,
        description="Tells gateways on one box apart. Default: the config file's name.",
    )
    state_dir: ConfigPath = Field(
        description="Holds certificates, accounts, jobs, history and the control socket. Default: `state/<name>`, "
        "or `/var/lib/ringway/<file name>` for a config in `/etc/ringway`."
    )
    ring_size: Size | None = Field(
        None, ge=2**16, le=2**30, description="Bytes of each worker's value ring. Default: three seconds of changes."
    )
    client_memory: Size = Field(
        0,
        description="Bytes that all clients together can make the gateway hold. "
        "Default: 160 MiB, or 3,200 bytes a tag if that is more.",
    )
    opcua: OpcUaSettings = Field(default_factory=OpcUaSettings, description="The OPC UA server.")
    calculated: dict[str, CalculatedSettings] = Field(
        default_factory=dict, description="Tags worked out from other tags, by full name."
    )
    memory: dict[str, MemorySettings] = Field(
        default_factory=dict, description="Tags that the gateway itself holds and keeps across restarts, by full name."
    )
    links: dict[str, LinkEntry] = Field(
        default_factory=dict, description="Tags that are written when an expression changes, by the target's name."
    )
    schedules: dict[str, ScheduleSettings] = Field(
        default_factory=dict, description="Shifts and other periods on which calculated tags are reset, by name."
    )
    alarms: dict[str, AlarmSettings] = Field(default_factory=dict, description="The alarms, by name.")
    history: HistorySettings = Field(
        default_factory=HistorySettings, description="How long the values of tags with `history: true` are kept."
    )
    outputs: dict[str, OutputSettings] = Field(
        default_factory=dict, description="The brokers and databases that get every change, by name."
    )
    spool: SpoolSettings = Field(default_factory=SpoolSettings, description="What is kept for an output that is away.")
    jobs: JobsSettings | None = Field(None, description="Turns on job orders and recipes.")
    mqtt: MqttSettings | None = Field(None, description="Turns on publishing to an MQTT broker.")
    rpc: RpcSettings | None = Field(None, description="Turns on the MessagePack-RPC server.")
    log: LogSettings = Field(default_factory=LogSettings, description="What is logged, and how.")
    http: HttpSettings | None = Field(None, description="Turns on metrics and health checks over HTTP.")
    telemetry: TelemetrySettings | None = Field(None, description="Turns on export to OpenTelemetry.")

    def implied_outputs(self) -> dict[str, OutputSettings]:
        """By the key of the section. A section implies an output by having an `as_output` method."""
        return {key: section.as_output() for key, section in self if hasattr(section, "as_output")}

    def all_outputs(self) -> dict[str, OutputSettings]:
        """What the forwarder runs. No name under `outputs` has a space, so an implied one takes nobody's."""
        return self.outputs | {f"{key} section": output for key, output in self.implied_outputs().items()}

    def mistakes(self, tags: Mapping[str, Tag]) -> Iterable[Mistake]:
        yield from schedule_mistakes(self.calculated, self.schedules)
        if self.mqtt and not self.jobs:
            yield from self.mqtt.mistakes_without_jobs()
