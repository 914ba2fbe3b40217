"""The compiled config, as the supervisor hands it to its children."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.config.sections.gateway import GatewaySettings
from pipeline.model.device import Device
from pipeline.model.tag import Tag


@dataclass(frozen=True, eq=False)
class Plan:
    path: Path  # the config file
    settings: GatewaySettings
    devices: dict[str, Device] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # alias to a tag's full name
    calculated: list[Tag] = field(default_factory=list)  # named in full; the address is the expression
    own_tags: list[Tag] = field(default_factory=list)  # memory tags and the status tags of links, named in full
    warnings: list[str] = field(default_factory=list, kw_only=True)  # each with its file and line
    overridden: list[str] = field(default_factory=list, kw_only=True)  # lines that an environment variable outvotes
    # Filled in by placement.
    calculated_slots: list[int] = field(default_factory=list)
    own_slots: list[int] = field(default_factory=list)
    slot_count: int = 0
    index_count: int = 0
