"""When a subscription publishes, by a clock that the test moves."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from pipeline.opcua.subscriptions import subscription as module
from pipeline.opcua.subscriptions.memory import SessionMemory
from tests.opcua.subscriptions.test_engine import Rig, floats


class Timer:
    def __init__(self, ring):
        self.ring, self.when = ring, math.inf

    def no_later_than(self, when):
        self.when = min(self.when, when)

    def cancel(self):
        self.when = math.inf


@pytest.fixture
def publish(monkeypatch):
    """The times of the messages with values, in ms, to a client that always has a request waiting."""
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now, thread_time=lambda: 0.0)
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(module, "Timer", Timer)
    monkeypatch.setattr(module, "asyncio", Mock())

    def run(interval, changes, held=0):
        rig, session, sent = Rig(), Mock(congested=False, max_response=2**20), []
        coalescer = Mock(held_since=math.inf)
        subscription = module.Subscription(
            1, 1, session, SessionMemory(rig.budget), (rig.engine, coalescer, None), Mock()
        )
        rig.engine.queues[1] = subscription.queues
        subscription.configure(interval, 3000, 1000, 0, 0)
        subscription.attach(queue := module.PublishQueue(session, Mock()))
        rig.add(1, [0])

        def wait_until(milliseconds):
            while (timer := subscription.timer).when <= 100 + milliseconds / 1000:
                clock.now, before = max(clock.now, timer.when) + 1e-9, subscription.notifications
                timer.cancel()
                queue.publish(Mock(timeout_hint=0), b"")
                timer.ring()
                sent.extend([1000 * (clock.now - 100)] * (subscription.notifications > before))
            clock.now = max(clock.now, 100 + milliseconds / 1000)

        wait_until(100)
        sent.clear()
        for value, when in enumerate(changes, 1):
            wait_until(when + held)
            coalescer.held_since = 100 + when / 1000
            rig.emit(floats([0], value))
        wait_until(changes[-1] + 100)
        return np.array(sent)

    return run


def test_changes_wait_for_the_end_of_a_cycle(publish):
    assert publish(20, [103, 107, 151]) == pytest.approx([120, 160], abs=0.01)


def test_a_change_that_was_held_past_the_end_of_its_cycle_does_not_wait_for_the_next(publish):
    assert publish(20, [118, 138, 150], held=4) == pytest.approx([122, 142, 160], abs=0.01)


def test_a_cycle_sends_once_though_a_held_change_follows(publish):
    assert publish(20, [110, 118], held=4) == pytest.approx([120, 140], abs=0.01)


def test_at_the_shortest_interval_each_poll_goes_as_it_comes_whatever_its_jitter(publish):
    polls = 103 + 10 * np.arange(200) + np.random.default_rng(1).uniform(0, 8, 200)
    assert publish(10, polls) == pytest.approx(polls, abs=0.01)


def test_faster_changes_keep_to_the_interval_and_leave_no_lasting_delay(publish):
    burst, polls = 103 + np.arange(1000), 1103 + 10 * np.arange(100)
    sent = publish(10, np.concatenate([burst, polls]))
    assert 100 <= np.count_nonzero(sent < 1103) <= 105
    assert sent[-50:] == pytest.approx(polls[-50:], abs=0.01)
