"""What the user asked of an import, and what it has found."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.config.report import Problem, Report, shown
from pipeline.config.tag_keys import name_fault
from pipeline.config.tag_list import MAX_TAGS, SpecPool
from pipeline.model.driver import load_driver
from pipeline.model.settings import DeviceSettings
from pipeline.model.tag import Tag

_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")


@dataclass(frozen=True)
class Options:
    blocks: dict[str, int] = field(default_factory=dict)  # DB numbers by block name; "" for the only block
    base: int | None = None  # the number of the first Modbus register
    table: str = ""
    plain: bool = False  # 40001 is a register's number, not table 4
    order: str = ""
    scale: str = ""  # what a register map's scale column does: "multiply", "divide" or "exponent"
    unit: str = ""  # which of a register map's devices to take
    packed_strings: bool | None = None  # whether no filler byte follows an S7 string of odd length
    driver: str = ""
    writable: bool = False
    encoding: str = "utf-8"


class Source(NamedTuple):
    line: int
    description: str = ""
    may_write: bool = True


class Device(NamedTuple):
    keys: dict[str, str]
    tags: list[Tag]


@dataclass
class Plant:
    """What a file with several devices holds."""

    devices: dict[str, Device] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    serves_opcua: bool = True


class Collector:
    """Every tag passes its driver's check, so that `ringway check` takes what an import prints."""

    def __init__(self, options: Options, report: Report) -> None:
        self.options = options
        self.report = report  # of the file being read, for mistakes that spoil the whole import
        self.driver = ""
        self.tags: dict[str, Tag] = {}
        self.skipped: list[Problem] = []
        self.notes: dict[str, None] = {}  # what was assumed
        self.plant: Plant | None = None  # in place of `tags`
        self._prefix = ""  # of the names in messages
        self._expected = 0

    def of_device(self, name: str, driver: str, settings: DeviceSettings) -> "Collector":
        """For the tags of one device of a plant. It shares the messages."""
        other = Collector(self.options, self.report)
        other.use_driver(driver)
        other.skipped, other.notes, other._prefix, other._settings = self.skipped, self.notes, f"{name}.", settings
        return other

    def use_driver(self, name: str) -> None:
        if self.driver not in ("", name):
            self.report.stop(
                0, f"this is for the {name} driver and the file before it for {self.driver}; import each alone"
            )
        self.driver = name
        self._pool = SpecPool(load_driver(name))
        self._settings = self._pool.driver.settings.model_construct()

    def expect(self, count: int, line: int) -> None:
        """Called before structures are expanded, since a few lines can stand for billions of tags."""
        self._expected += count
        self._limit(self._expected, line)

    def _limit(self, count: int, line: int) -> None:
        if count > MAX_TAGS:
            self.report.stop(line, f"this makes too many tags: the limit is {MAX_TAGS:,}; export a part")

    def add(self, name: str, address: str, keys: dict[str, str], source: Source, decimal_mark: str = ".") -> None:
        """`keys` are tag keys, as text."""
        if len(self.tags) >= MAX_TAGS:
            self._limit(len(self.tags) + 1, source.line)
        pairs = tuple(keys.items())
        if self.options.writable and source.may_write:
            pairs += (("writable", "true"),)
        spec, faults = self._pool.parse(pairs, decimal_mark)
        tag = Tag(name, address, spec, source.description and _BLANKS.sub(" ", source.description).strip())
        why = name_fault(name) or (faults[0].message if faults else self._refusal(tag))
        if why:
            self.skip(name, source.line, why)
        else:
            self.tags[name] = tag

    def _refusal(self, tag: Tag) -> str:
        if tag.name in self.tags:
            return "an earlier tag has the same name"
        if tag.name.startswith("_status."):
            return "the device's own status tags have such names"
        try:
            self._pool.driver.check_tag(self._settings, tag)
        except ValueError as error:
            return str(error)
        return ""

    def skip(self, name: str, line: int, why: str) -> None:
        self._limit(len(self.skipped) + 1, line)
        self.skipped.append(Problem(self.report.file, line, f"skipped {shown(self._prefix + name)}: {why}"))

    def note(self, text: str) -> None:
        self.notes[text] = None
