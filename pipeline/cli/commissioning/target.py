"""Finds the device and the tags that a commissioning command means, and talks to it with no gateway between."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TypeVar

import uvloop

from pipeline.cli.commissioning.device_options import DeviceFlags, TagFlags
from pipeline.cli.trace_printing import printed_trace
from pipeline.config.disabled import DisabledDevices
from pipeline.config.load import build_device, load_device
from pipeline.config.report import ConfigError, Report, shown, suggest
from pipeline.config.tag_list import Amender, SpecPool, TagList
from pipeline.device_io.connection import Connection
from pipeline.formats.text import printable
from pipeline.model.amendments import Amendments
from pipeline.model.device import Device
from pipeline.model.driver import Link, LinkError, load_driver
from pipeline.model.errors import UserError
from pipeline.model.tag import Tag
from pipeline.model.trace import Trace

T = TypeVar("T")


def find_device(flags: DeviceFlags, writing: bool = False) -> Device:
    keys = _pairs("--set", flags.keys, {"host": flags.host, "port": flags.port})
    if flags.config is None:
        if flags.name or not flags.driver:
            raise UserError("name a device with --driver and --host, or with --config and --device")
        return build_device(flags.driver, keys, {}, flags.driver.lower())
    if flags.driver or keys:
        raise UserError("--config says how to reach the device; leave out --driver, --host, --port and --set")
    settings, device = load_device(flags.config, flags.name)
    # A look is allowed, since a device is often disabled to free its line for one.
    disabled = DisabledDevices(settings.state_dir).names() if writing else ()
    if writing and (not device.enabled or device.name in disabled):
        raise UserError(f"{device.name} is out of service; nothing was sent")
    return device


def find_tags(device: Device, words: Sequence[str], flags: TagFlags, writing: bool) -> list[Tag]:
    """Each word is the name of one of the device's tags, or else an address."""
    keys = _pairs("--tag", flags.keys, {"type": flags.type, "order": flags.order, "length": flags.length})
    sought = {*words, *(word.removeprefix(f"{device.name}.") for word in words)}
    meant = [tag for tag in device.tags if tag.name in sought]
    named = {name: tag for tag in meant for name in (f"{device.name}.{tag.name}", tag.name)}
    if keys and (not words or any(word in named for word in words)):
        raise UserError("--type, --order, --length and --tag describe an address; a named tag follows its config")
    tags = []
    for word in words:
        try:
            tags.append(named.get(word) or _at_address(device, word, keys, writing))
        except ConfigError as error:
            hint = suggest(word, [tag.name for tag in device.tags])
            unnamed = f"\n{device.name} has no tag of that name{hint}" if device.tags else ""
            raise UserError(f"{error}{unnamed}") from None
    return tags


def _at_address(device: Device, address: str, keys: Mapping[str, str], writing: bool) -> Tag:
    """A look at a word of unknown type shows it raw. A write never guesses."""
    try:
        return _checked(device, address, {**keys, "writable": str(writing)})
    except ConfigError as error:
        if writing or "type" in keys:
            raise
        try:
            return _checked(device, address, {**keys, "type": "uint16"})
        except ConfigError:
            raise error from None


def _checked(device: Device, address: str, keys: Mapping[str, str]) -> Tag:
    tags = TagList(pool := SpecPool(load_driver(device.driver)), report := Report())
    tags.add(address, address, "", tuple(keys.items()), 0)
    [tag] = tags.completed(Amender(pool, device.settings, Amendments(), report)).tags
    report.finish()
    return tag


def _pairs(flag: str, texts: Sequence[str] | None, own_flags: Mapping[str, str]) -> dict[str, str]:
    pairs = {key: value for key, value in own_flags.items() if value}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"{flag} needs KEY=VALUE, not {shown(text)}")
        if key in pairs:
            raise UserError(f"{shown(key)} is given twice")
        pairs[key] = value
    return pairs


def talk(device: Device, conversation: Callable[[Link], Awaitable[T]], traced: bool = False) -> T:
    async def connected(trace: Trace | None) -> T:
        link = load_driver(device.driver).link(device.settings)
        connection = Connection(device.name, device.settings, link, lambda: None)
        connection.set_trace(trace)
        try:
            await connection.open()
            return await conversation(link)
        finally:
            await link.close()

    try:
        with printed_trace(device.driver) if traced else nullcontext() as trace:
            return uvloop.run(connected(trace))
    except LinkError as error:
        raise UserError(printable(f"{device.name}: {error}")) from None
