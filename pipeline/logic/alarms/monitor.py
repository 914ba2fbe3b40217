"""From batches to changes of level. It holds all evaluation scratch, and a reload replaces it."""

import asyncio
import copy
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.expressions.formulas import Formulas
from pipeline.expressions.group import Results
from pipeline.logic.alarms.condition import FAULT, Condition
from pipeline.logic.alarms.detector import Detector, as_limits
from pipeline.logic.alarms.rules import Rule
from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.table import TagTable
from pipeline.model.types import DataType, Slots
from pipeline.runtime.turns import TURN

log = logging.getLogger(__name__)

MAX_BACKLOG = 200_000  # changes
_FEW = 20


class _Change(NamedTuple):
    row: int
    level: int
    quality: int
    time: int
    table: TagTable  # as it was then, for the message


Report = Callable[[Condition, int, int, str, int], None]  # the level, the quality, the message and the time


class Monitor:
    def __init__(
        self,
        table: TagTable,
        tags: TagTable,
        rules: Sequence[Rule],
        report: Report,
        is_out_of_service: Callable[[Rule], bool],
        old: "Monitor | None",
    ) -> None:
        """It may be made on a thread, since it looks at no state until `start`."""
        self._table, self._rules, self._report = table, rules, report
        self._is_out_of_service = is_out_of_service
        self._rows = {rule.condition: row for row, rule in enumerate(rules)}
        plans = [as_limits(row, rule.settings, rule.expression) for row, rule in enumerate(rules)]
        self._formulas = Formulas(table, tags, [formula for formula, _ in plans], for_alarms=True)
        self._detector = Detector([rule.settings for rule in rules], [limits for _, limits in plans])
        self._listed = np.zeros(len(rules), np.bool_)
        self._faulty = np.zeros(len(rules), np.bool_)
        self._backlog: deque[_Change] = deque()
        self._turn: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        pairs = [(row, old._rows[one]) for one, row in self._rows.items() if old and one in old._rows]
        same = [(row, was) for row, was in pairs if old and rules[row].settings is old._rules[was].settings]
        self._unchanged = np.array(same, np.intp).reshape(-1, 2).T  # rows here, and in the old detector
        self._old_detector = old._detector if old else None

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        conditions = list(self._rows)
        self._detector.resume([one.level for one in conditions], [one.quality for one in conditions])
        self._listed[:] = [condition.retain for condition in conditions]
        self._faulty[:] = self._detector.quality == FAULT
        if self._old_detector:
            rows, old_rows = self._unchanged
            self._detector.inherit(rows, self._old_detector, old_rows)
            self._old_detector = None

    def grow(self) -> None:
        self._formulas.grow(len(self._table))

    def take(self, parts: Sequence[Batch]) -> None:
        for part in parts:
            self._formulas.touch(part.where)
        self.evaluate()

    def evaluate(self) -> None:
        for results in self._formulas.evaluate():
            bits = results.bits
            values = bits.astype(np.float64) if results.type is DataType.BOOL else bits.view(np.float64)
            moved, requalified = self._detector.update(results.keys, values, results.status, self._loop.time())
            if np.count_nonzero(results.status):
                moved = np.union1d(moved, self._clear_out_of_service(results))
            if len(moved) or len(requalified):
                # Nobody is told of the quality of an alarm that is in no list, unless a fault has made it blind.
                faulty = self._detector.quality[requalified] == FAULT
                told = self._listed[requalified] | (self._detector.level[requalified] != 0) | faulty
                told |= self._faulty[requalified]
                self._faulty[requalified] = faulty
                self._queue(np.union1d(moved, requalified[told]))
        self._arm()

    def _clear_out_of_service(self, results: Results) -> Slots:
        rows = results.keys[results.status == status.BAD_OUT_OF_SERVICE]
        active = rows[self._detector.level[rows] != 0].tolist()
        rows = np.array([row for row in active if self._is_out_of_service(self._rules[row])], np.intp)
        if len(rows):
            self._detector.clear(rows)
        return rows

    def follow(self, condition: Condition) -> None:
        """Call after every change to a condition."""
        if (row := self._rows.get(condition)) is not None:
            self._listed[row] = condition.retain

    def quality(self, condition: Condition) -> int:
        row = self._rows.get(condition)
        return condition.quality if row is None else int(self._detector.quality[row])

    def close(self) -> None:
        for handle in (self._turn, self._timer):
            if handle:
                handle.cancel()
        self._work(math.inf)

    def _arm(self) -> None:
        if self._detector.next_due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = self._detector.next_due
            # The floor keeps thousands of different delays from waking the loop for each.
            self._timer = self._loop.call_later(max(self._timer_due - self._loop.time(), 0.01), self._expire)

    def _expire(self) -> None:
        self._timer_due = math.inf
        self._queue(self._detector.expire(self._loop.time()))
        self._arm()

    def _queue(self, rows: Slots) -> None:
        if not len(rows):
            return
        at_once = len(rows) <= _FEW and not self._backlog
        table, now = self._table if at_once else _frozen(self._table), time.time_ns()
        states = zip(
            rows.tolist(), self._detector.level[rows].tolist(), self._detector.quality[rows].tolist(), strict=True
        )
        self._backlog += [_Change(row, level, quality, now, table) for row, level, quality in states]
        if len(self._backlog) > max(MAX_BACKLOG, 4 * len(self._rules)):
            self._thin()
        if at_once:
            self._work(math.inf)
        elif not self._turn:
            self._turn = self._loop.call_soon(self._work, TURN)

    def _thin(self) -> None:
        """Keep the last raising and the last change of each alarm."""
        changes = list(self._backlog)
        raised = {change.row: place for place, change in enumerate(changes) if change.level}
        last = {change.row: place for place, change in enumerate(changes)}
        self._backlog = deque(changes[place] for place in sorted({*raised.values(), *last.values()}))
        log.warning("alarms change faster than they can be told, so repeats are left out: give them delays")

    def _work(self, seconds: float) -> None:
        self._turn, end = None, time.monotonic() + seconds
        while self._backlog and time.monotonic() < end:
            self._tell(self._backlog.popleft())
        if self._backlog:
            self._turn = self._loop.call_soon(self._work, TURN)

    def _tell(self, change: _Change) -> None:
        rule = self._rules[change.row]
        condition = rule.condition
        message = rule.render(change.table) if change.level and change.level != condition.level else condition.message
        self._report(condition, change.level, change.quality, message, change.time)


def _frozen(table: TagTable) -> TagTable:
    frozen = copy.copy(table)
    frozen.types, frozen.bits, frozen.status = table.types.copy(), table.bits.copy(), table.status.copy()
    frozen.boxed = dict(table.boxed)
    return frozen
