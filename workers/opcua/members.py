"""Serves tags of which some are members of structures. Each structure is fetched once, for all its members."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.model import status
from pipeline.model.driver import Closed, NoReply, Reading, Scan
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import ARRAY, Slots
from workers.opcua import columns, readings
from workers.opcua.address import split_member
from workers.opcua.reads import Push, Reader
from workers.opcua.structures import STRUCTURE, Shape
from workers.opcua.texts import Texts
from workers.opcua.unpacking import Sample, Unpacker, sample_at

_EMPTY_ARRAY = 5  # bytes of such a Variant


class _Node:
    """The tags in one structure, and where they lie in its last shape."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.paths: list[str] = []
        self.shape: Shape | None = None
        self.places = np.zeros((0, 5), np.int64)  # the tag's row, and then its Spot
        self.reported: set[int] = set()


class Members:
    """`sources` are the tags to ask the server for: the plain ones, and then one for each structure."""

    def __init__(self, unpacker: Unpacker, tags: Sequence[Tag]) -> None:
        self._unpacker, self._tags, self._log = unpacker, tags, unpacker.session.log
        self._nodes: dict[str, _Node] = {}
        plain = []
        for row, tag in enumerate(tags):
            path, address = split_member(tag.address)
            if path or (address in unpacker.wholes and unpacker.members.get(address) and not tag.spec.type):
                node = self._nodes.get(address) or self._nodes.setdefault(address, _Node())
                node.rows.append(row)
                node.paths.append(path)
            else:
                plain.append(row)
        self._plain, self.structures = np.array(plain, np.intp), list(self._nodes)
        self.sources = tags
        if self._nodes:
            wholes = (Tag(tags[node.rows[0]].name, address, TagSpec()) for address, node in self._nodes.items())
            self.sources = [*(tags[row] for row in plain), *wholes]
            self._declared = readings.Declared(tags)
            self._texts = Texts(tags, unpacker.session.settings.encoding, partial(self._log.warning, "%s"))

    def take(self, push: Push, rows: Slots, reading: Reading) -> None:
        """Passes on values of `sources` as values of the tags."""
        if reading.missed_since is not None:
            push = partial(_push_after_loss, push, reading.missed_since)
        rows, reading, samples = self.split(rows, reading)
        if len(rows) or not samples:
            push(rows, reading)
        if samples:
            self._unpacker.submit(samples, lambda samples, shapes: push(*self.unpack(samples, shapes)))

    def split(self, rows: Slots, reading: Reading) -> tuple[Slots, Reading, list[Sample]]:
        samples = []
        if self._nodes:
            first = len(self._plain)
            for entry in np.flatnonzero(rows >= first).tolist():
                samples.append(sample_at(reading, entry, self.structures[rows[entry] - first]))
            plain = np.flatnonzero(rows < first)
            rows, reading = self._plain[rows[plain]], readings.take(reading, plain)
        if reading.boxed:
            for entry in np.flatnonzero(reading.types == STRUCTURE).tolist():
                empty = len(reading.boxed.pop(entry)) <= _EMPTY_ARRAY
                self._unpacker.notice_whole(self._tags[rows[entry]].address, empty)
                readings.refuse(reading, entry, status.BAD_NOT_SUPPORTED)
        return rows, reading, samples

    def unpack(self, samples: Sequence[Sample], shapes: Sequence[Shape | None]) -> tuple[Slots, Reading]:
        parts = [self._places(sample.address, shape) for sample, shape in zip(samples, shapes, strict=True)]
        sizes = [len(part) for part in parts]
        rows, codes, starts, ends, refusals = np.concatenate(parts).T
        bases = np.repeat(np.cumsum([0, *(len(sample.variant) for sample in samples[:-1])]), sizes)
        statuses = np.repeat(np.array([sample.status for sample in samples], np.uint32), sizes)
        times = np.repeat(np.array([sample.time for sample in samples], np.int64), sizes)
        reading = Reading(codes.astype(np.uint8), np.zeros(len(rows), np.uint64), statuses, time=times)
        refused = np.flatnonzero(refusals)
        statuses[refused], reading.types[refused] = refusals[refused], 0
        body = b"".join(sample.variant for sample in samples)
        columns.fill_values(reading, columns.Encoded(body), starts + bases, ends + bases, rows, self._texts)
        return rows, self._declared.check(rows, reading)

    def _places(self, address: str, shape: Shape | None) -> Slots:
        node = self._nodes[address]
        if shape is not node.shape or not len(node.places):
            places = [self._place(address, shape, *each) for each in zip(node.rows, node.paths, strict=True)]
            node.shape, node.places = shape, np.array(places, np.int64)
        return node.places

    def _place(self, address: str, shape: Shape | None, row: int, path: str) -> tuple[int, ...]:
        if shape is None:
            return row, 0, 0, 0, 0
        spot, reported = shape.find(path), self._nodes[address].reported
        if spot.code & ~ARRAY == STRUCTURE:
            self._unpacker.notice_whole(address)
            return row, 0, 0, 0, status.BAD_NOT_SUPPORTED
        if spot.status == status.BAD_CONFIGURATION_ERROR and row not in reported:
            if not reported:
                name = self._tags[row].name
                self._log.warning("tag %s: %s has no member %s; `ringway browse` lists them", name, address, path)
            reported.add(row)
        return row, *spot


def _push_after_loss(push: Push, since: int, rows: Slots, reading: Reading) -> None:
    push(rows, replace(reading, missed_since=since))


class ReadScan(Scan):
    def __init__(self, unpacker: Unpacker, tags: Sequence[Tag]) -> None:
        self._unpacker, self._tags = unpacker, tags
        self._reading = Reading.blank(tags)

    def describe(self) -> list[str]:
        nodes = {split_member(tag.address)[1] for tag in self._tags}
        return [f"subscribe to {len(nodes)} nodes"]

    def reading(self) -> Reading:
        return self._reading

    async def requests(self) -> AsyncIterator[None]:
        session, members = self._unpacker.session, Members(self._unpacker, self._tags)
        reader, done = Reader(session, members.sources), 0
        reading = readings.Declared(self._tags).refusals(np.arange(len(self._tags)), status.BAD_NODE_ID_UNKNOWN)
        while done < len(members.sources):
            read = partial(self._read_some, members, reader, done, reading)
            try:
                done += await read()
            except (NoReply, Closed) as error:
                done += await session.keeper.retry(error, read)
            yield
        self._reading = reading

    async def _read_some(self, members: Members, reader: Reader, first: int, target: Reading) -> int:
        """Returns how many sources one call covered."""
        unpacker = self._unpacker
        known = len(unpacker.definitions.layouts)
        covered, part = await reader.read_some(range(len(members.sources)), first)
        rows, part, samples = members.split(covered, part)
        readings.store(target, rows, part)
        if samples:
            if (shapes := await unpacker.shapes_of(samples)) is None:
                raise await unpacker.start_anew()
            if len(unpacker.definitions.layouts) != known:  # the values are older than their definitions
                return await self._read_some(members, reader, first, target)
            readings.store(target, *members.unpack(samples, shapes))
        return len(covered)
