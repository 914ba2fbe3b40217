"""Carries out `ringway write`, and says exactly what is known of the outcome."""

import time
from collections.abc import Sequence

from pipeline.cli.commissioning.target import talk
from pipeline.cli.commissioning.value_text import explain, raw_value, show
from pipeline.device_io.connection import Connection
from pipeline.device_io.whole import read_whole
from pipeline.model import status
from pipeline.model.device import Device
from pipeline.model.driver import Link, LinkError, Reading, Write
from pipeline.model.errors import UserError
from pipeline.model.tag import NEVER, Tag
from pipeline.model.types import DataType


def write_and_report(device: Device, tag: Tag, words: Sequence[str], traced: bool) -> None:
    if not tag.spec.writable:
        raise UserError(f"{tag.name} is read-only; give it `writable: true` in the config")
    print(talk(device, lambda link: _write(link, tag, words, device.settings.write_timeout), traced))


async def _write(link: Link, tag: Tag, words: Sequence[str], patience: float) -> str:
    if tag.spec.poll == NEVER:
        await _send(link, tag, tag.spec.raw_code, words, patience)
        return f"{tag.name}: written"
    [before] = show([tag], reading := await _read_before(link, tag))
    code = tag.spec.raw_code
    if tag.spec.type is DataType.UNKNOWN:
        if status.is_bad(before.status):
            raise UserError(f"{tag.name}: {before.text}; nothing was sent")
        code = int(reading.types[0])
    await _send(link, tag, code, words, patience)
    try:
        after = show([tag], await read_whole(link, [tag]))[0].text
    except LinkError as error:  # a write may well restart the device; it must not look as if it had failed
        return f"{tag.name}: written, but it cannot be read back: {error}"
    return f"{tag.name}: written; it was {before.text}, and is now {after}"


async def _read_before(link: Link, tag: Tag) -> Reading:
    """Twice. A second reply shows that the device keeps its connection, so the write need not wait for a hang-up."""
    for _ in range(2):
        reading = await read_whole(link, [tag])
        if status.is_bad(int(reading.status[0])):  # perhaps nothing was asked
            break
        if isinstance(link.keeper, Connection):
            link.keeper.uses += 1
    return reading


async def _send(link: Link, tag: Tag, code: int, words: Sequence[str], patience: float) -> None:
    attempt = Write(tag, code, raw_value(words, tag, code))
    try:
        await link.write([attempt], time.monotonic() + patience)
    except LinkError as error:
        if not status.is_good(attempt.status):
            raise UserError(f"{tag.name}: {error}\nThe write is {explain(attempt.status)}") from None
    if not status.is_good(attempt.status):
        raise UserError(f"{tag.name}: the write is {explain(attempt.status)}")
