"""The publisher's end of one worker's rings: drains values into the hub, and holds that no stale value stays Good."""

import asyncio
import logging
import math
import time
from functools import partial

import numpy as np

from pipeline.model import records, status
from pipeline.model.batch import Batch
from pipeline.model.columns import all_are
from pipeline.model.device import Device
from pipeline.model.types import type_name
from pipeline.publisher.commands import Commands
from pipeline.publisher.diagnostics import link_batch
from pipeline.publisher.hub import Hub
from pipeline.ring.counters import BEAT_EVERY, STALE_AFTER, Counters, Heartbeat
from pipeline.ring.frames import (
    Control,
    Gap,
    Kind,
    LinkState,
    TagCause,
    ValuesLost,
    WriteResult,
    decode_control,
    decode_values,
)
from pipeline.ring.ring import Consumer, Frame, Producer, RingPair, silence, wake
from pipeline.runtime import tracing

log = logging.getLogger(__name__)

_MAX_LAG = 0.25  # seconds behind a busy ring that still count as up to date
_DRAIN_BYTES = 2**20  # a turn, after which clients get theirs
_LARGE_FRAME = 4096  # values. It is not joined to others, since its slots are often consecutive


class RingReader:
    def __init__(self, hub: Hub, name: str, rings: RingPair, counters: Counters, heartbeat: Heartbeat) -> None:
        self._hub = hub
        self._name = name
        self._rings = rings
        self._counters = counters
        self._heartbeat = heartbeat
        self._ring = Consumer(rings.values, rings.wake_worker)
        self._commands = Commands(Producer(rings.commands, rings.wake_worker))
        self._devices: dict[int, Device] = {}
        self._tokens: dict[int, int] = {}  # of the devices that are up
        self._all_bad = True  # nothing has come since the worker was last given up
        self._needs_resend = True
        self._garbled = False  # since the last tick. Asking again at once would bring the same frame, without end
        self._pauses, self._dropped = hub.pauses.count(), self._ring.dropped.load()
        self._backlog_is_cut = self._dropped > 0  # so its last values may be long out of date
        self._made_good = self._dropped  # the drops whose tags have since come
        self._outage_began = counters.recorded_until.load()
        self._drained_at = -math.inf
        self._reported: set[int] = set()
        self._streamed = self._streamed_bad = 0  # since the last tick
        self.follow()

    def follow(self) -> None:
        """Take this worker's devices from the hub's plan."""
        devices = self._hub.plan.devices.values()
        self._devices = {device.index: device for device in devices if device.worker == self._name}
        for index, token in list(self._tokens.items()):
            self._route_writes(index, token if index in self._devices else 0)

    @property
    def caught_up(self) -> bool:
        return self._ring.empty and not self._ring.wants_room.load()

    def _is_up_to_date(self) -> bool:
        """Not while a backlog is being replayed, nor while the worker is late with its beat."""
        if self._all_bad:
            return True
        if self._backlog_is_cut or self._ring.wants_room.load() or self._heartbeat.age() > 2 * BEAT_EVERY:
            return False
        return self._ring.empty or time.monotonic() - self._drained_at < _MAX_LAG

    def _is_overflowing(self) -> bool:
        return self._ring.dropped.load() != self._made_good

    def start(self) -> None:
        self._hub.overflowing[self._name] = self._is_overflowing
        self._hub.up_to_date[self._name] = self._is_up_to_date
        asyncio.get_running_loop().add_reader(self._rings.wake_publisher, self.drain)
        self.drain()

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._rings.wake_publisher)
        self._hub.up_to_date.pop(self._name, None)
        self._hub.overflowing.pop(self._name, None)
        self._commands.give_up()
        self._rings.close()

    def tick(self) -> None:
        self._notice_pause()
        if self._streamed and tracing.enabled():
            counts = {"items": self._streamed, "succeeded": self._streamed - self._streamed_bad}
            with tracing.span("stream", None, time.time_ns() - int(BEAT_EVERY * 1e9), worker=self._name, **counts):
                pass
        self._streamed = self._streamed_bad = 0
        self._garbled = False
        if not self._ring.wants_room.load() and self._ring.empty:
            self._made_good = self._dropped
        if self._ring.empty:
            self._check_worker()
        else:
            wake(self._rings.wake_publisher)  # the worker may have stopped between a frame and its doorbell

    def drain(self) -> None:
        doorbell = self._rings.wake_publisher
        silence(doorbell)
        self._notice_pause()
        batches: dict[int, Batch] = {}  # frames of different devices share no slot, so they go on together
        made_good = self._made_good if self._ring.wants_room.load() else self._dropped
        began, frames = time.monotonic(), self._ring.pop(_DRAIN_BYTES)
        for frame in frames:
            if frame.kind == Kind.CONTROL or frame.device in batches:
                self._emit(batches)
            try:
                if frame.kind == Kind.CONTROL:
                    self._obey(frame.device, decode_control(frame.payload))
                else:
                    batches[frame.device] = self._decode(frame)
            except Exception:
                log.exception("worker %s sent a frame that makes no sense", self._name)
                self._counters.undecodable.add(frame.values)
                self._garbled = True
                self._obey(frame.device, Gap(new_worker=True))
        self._emit(batches)
        # Not `empty` alone: the worker may have pushed since, and clients would have a turn with the old values.
        if self._ring.empty or sum(len(it.payload) for it in frames) < _DRAIN_BYTES // 2:
            self._drained_at, self._made_good = began, made_good
            if self._backlog_is_cut:
                self._doubt_backlog()
        if self._ring.empty:
            self._check_worker()
        else:
            wake(doorbell)

    def _notice_pause(self) -> None:
        """If the ring overflowed while this process stood still, the worker may be slow to send what is newer."""
        pauses, dropped = self._hub.pauses.count(), self._ring.dropped.load()
        if pauses != self._pauses and dropped != self._dropped and not self._backlog_is_cut:
            paused_for = time.monotonic() - self._hub.pauses.earliest(time.monotonic())
            self._backlog_is_cut, self._outage_began = True, time.time_ns() - int(paused_for * 1e9)
        self._pauses, self._dropped = pauses, dropped

    def _doubt_backlog(self) -> None:
        self._backlog_is_cut, self._needs_resend = False, True
        for device in self._devices.values():
            with_values = device.slots[self._hub.table.status[device.slots] < status.BAD]
            gap = records.Gap(records.GapCause.OVERFLOW, self._outage_began or None, time.time_ns(), None)
            self._hub.record_loss(with_values, gap)
            self._hub.invalidate(with_values, status.BAD_WAITING_FOR_INITIAL_DATA)

    def _decode(self, frame: Frame) -> Batch:
        self._all_bad = False
        batch = decode_values(frame.kind, frame.values, frame.payload)
        devices = self._hub.table.device[batch.where]
        if not all_are(devices, frame.device):  # made under an older plan
            batch = batch.take(devices == frame.device)
        self._streamed += len(batch)
        if np.count_nonzero(batch.status):
            self._streamed_bad += int(np.count_nonzero(batch.status >= status.BAD))
            self._count_undecodable(batch)
        return batch

    def _count_undecodable(self, batch: Batch) -> None:
        rows = np.flatnonzero(batch.status == status.BAD_TYPE_MISMATCH)
        self._counters.undecodable.add(len(rows))
        for code, first in zip(*np.unique(batch.types[rows], return_index=True), strict=True):
            if code not in self._reported:
                self._reported.add(int(code))
                table, slot = self._hub.table, batch.slots[rows[first]]
                kind = table.specs[slot].form or type_name(int(code))
                log.warning("%s: not a valid %s. More of this kind are only counted", table.names[slot], kind)

    def _emit(self, batches: dict[int, Batch]) -> None:
        parts = [batch for batch in batches.values() if len(batch) >= _LARGE_FRAME]
        if small := [batch for batch in batches.values() if 0 < len(batch) < _LARGE_FRAME]:
            parts.append(Batch.join(small))
        batches.clear()
        if parts:
            self._hub.emit(*parts)

    def _obey(self, index: int, message: Control) -> None:
        if isinstance(message, WriteResult):
            self._commands.resolve(message)
        elif isinstance(message, Gap):
            self._counters.replay_gaps.add(message.counted)
            self._needs_resend = True
            if message.new_worker and message.counted:
                self._give_up(f"worker {self._name} was restarted")
        elif isinstance(message, ValuesLost):
            slots = message.slots[self._hub.table.device[message.slots] == index].astype(np.intp)
            gap = records.Gap(records.GapCause.OVERFLOW, message.since, time.time_ns(), message.count)
            self._hub.record_loss(slots, gap)
        elif isinstance(message, TagCause):
            self._hub.causes.note(index, message.slots.astype(np.intp), message.words)
        elif isinstance(message, LinkState) and index in self._devices:
            self._all_bad = False
            self._set_link(self._devices[index], message)

    def _check_worker(self) -> None:
        if (age := self._heartbeat.age()) > STALE_AFTER:
            if not self._all_bad:  # one that has ended has no last beat, and is noticed at once
                self._give_up(f"worker {self._name} has stopped", age if age < math.inf else 0.0)
        elif self._needs_resend and not self._garbled:
            self._needs_resend = False
            self._ring.ask_for_resend()

    def _give_up(self, reason: str, silent_for: float = 0.0) -> None:
        self._all_bad = self._needs_resend = True
        self._commands.give_up()
        for device in self._devices.values():
            self._set_link(device, LinkState(0, reason, time.time_ns(), silent_for))

    def _set_link(self, device: Device, state: LinkState) -> None:
        self._route_writes(device.index, state.token)
        if not state.token:
            self._hub.causes.forget(device.index)
            with self._hub.stream.outage_since(state.time - int(state.silent_for * 1e9)):
                self._hub.invalidate(device.slots, status.BAD_NO_COMMUNICATION, state.time)
        if len(changes := link_batch(self._hub.table, device, state)):
            self._hub.emit(changes)

    def _route_writes(self, index: int, token: int) -> None:
        senders = self._hub.writes.senders
        if token:
            self._tokens[index] = token
            senders[index] = partial(self._commands.send, self._devices[index], token)
        elif self._tokens.pop(index, None):
            del senders[index]
