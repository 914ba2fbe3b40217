"""Tells the publisher, the counters and the log what one device does."""

import time
from collections.abc import Mapping

import numpy as np

from pipeline.model.driver import DeviceLog, Rows, Scan
from pipeline.ring.frames import Control, LinkState, TagCause
from workers.engine.device_counters import DeviceCounters
from workers.engine.group import Group
from workers.engine.outbox import Outbox

_LONGEST_CAUSE = 400  # characters


class Reporter:
    def __init__(self, device: int, outbox: Outbox, counters: DeviceCounters, log: DeviceLog) -> None:
        self._device, self._outbox, self._log = device, outbox, log
        self.counters = counters
        self._state: LinkState | None = None
        self._causes: dict[Group, Mapping[int, str]] = {}  # as the publisher knows them
        self.token = 0  # 0 while the device is down; a quiet reconnect keeps it

    def send(self, message: Control) -> None:
        self._outbox.control(self._device, message)

    def flush(self, group: Group) -> None:
        if not group.retired:
            # Not while the ring is full, where the causes of a device that wavers would pile up.
            if group.scan.causes is not self._causes.get(group, Scan.causes) and not group.tracker.starved:
                self._tell_causes(group, group.scan.causes)
            self.counters.count("values", self._outbox.flush(self._device, group.tracker))

    def tell_missed(self, group: Group, since: int, rows: Rows = slice(None)) -> None:
        self._outbox.tell_lost(self._device, group.slots[rows], since, 0)

    def retire(self, group: Group) -> None:
        group.retired = True
        group.end_pass()
        self._outbox.discard(group.tracker)
        self._tell_causes(group, {})
        del self._causes[group]

    def come_up(self) -> None:
        if not self.token:
            self._announce(LinkState(time.monotonic_ns(), "", time.time_ns()))
            self._log.info("connected")

    def go_down(self, reason: str, heard_at: float) -> None:
        """`heard_at` is the monotonic time up to which its values are known to be right."""
        self.counters.count("failures", 1)
        if self._state is None or self.token or self._state.reason != reason:
            self._announce(LinkState(0, reason, time.time_ns(), time.monotonic() - heard_at if self.token else 0.0))
            self._log.warning("%s", reason)

    def repeat_state(self) -> None:
        if self._state is not None:
            self.send(self._state)
        for group, causes in list(self._causes.items()):
            del self._causes[group]
            self._tell_causes(group, causes)

    def _tell_causes(self, group: Group, causes: Mapping[int, str]) -> None:
        known, self._causes[group] = self._causes.get(group, {}), causes
        news: dict[str, list[int]] = {}
        for row in known.keys() | causes.keys():
            if (words := causes.get(row, "")) != known.get(row, ""):
                news.setdefault(words, []).append(row)
        most = self._outbox.ring.capacity // 256
        for words, rows in news.items():
            for at in range(0, len(rows), most):
                self.send(TagCause(group.slots[rows[at : at + most]].astype(np.uint32), words[:_LONGEST_CAUSE]))

    def _announce(self, state: LinkState) -> None:
        self._state, self.token = state, state.token
        if not state.token:
            self._causes.clear()
        self.counters.link(state)
        self.send(state)
