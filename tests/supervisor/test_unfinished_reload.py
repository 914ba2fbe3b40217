"""A reload that is refused, or that a stop cuts short."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from pipeline.config.load import load_plan
from pipeline.config.placement import place
from pipeline.config.plan_news import PlanNews
from pipeline.model.errors import UserError
from pipeline.publisher import role as publisher_role
from pipeline.publisher.hub import Hub
from pipeline.ring.counters import Counters
from pipeline.supervisor import supervisor
from tests.support.alarms import DEVICE, write_config


def plan(directory, device=DEVICE):
    return load_plan(write_config(directory, "", device))


@pytest.mark.parametrize("stops", [False, True])
async def test_a_publisher_that_stops_while_it_prepares_does_not_commit(tmp_path, stops):
    context = SimpleNamespace(stopping=asyncio.Event(), counters=Counters.create())
    publisher = publisher_role.Publisher(context)
    hub = publisher._hub = Hub(place(plan(tmp_path)))
    new = place(plan(tmp_path, DEVICE.replace(" n:", " m:")), hub.plan)
    prepare_reload = hub.prepare_reload

    def prepare_and_stop(plan):
        if stops:
            context.stopping.set()
        return prepare_reload(plan)

    hub.prepare_reload = prepare_and_stop
    await publisher.handlers["configure"](PlanNews.of(new, hub.plan), {})
    assert ("d.n" in hub.table.slot_of) == stops


@pytest.mark.parametrize("error", [UserError("a fault"), asyncio.CancelledError()])
async def test_workers_are_not_told_of_a_plan_that_a_stop_kept_from_the_publisher(tmp_path, error):
    running = supervisor.Supervisor(plan(tmp_path))
    running.publisher.reconfigure, running._update_workers = mock.AsyncMock(side_effect=error), mock.AsyncMock()
    with pytest.raises(type(error)):
        await running.apply(plan(tmp_path))
    assert running._update_workers.called == isinstance(error, UserError)


async def test_a_reload_that_needs_too_many_workers_changes_nothing(tmp_path, monkeypatch):
    running = supervisor.Supervisor(plan(tmp_path))
    before = running.plan
    monkeypatch.setattr(supervisor, "MAX_PROCESSES", 1)
    with pytest.raises(UserError, match="restart the gateway"):
        await running.apply(plan(tmp_path, DEVICE.replace(" n:", " m:")))
    assert running.plan is before
