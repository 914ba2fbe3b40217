"""A Redis dump that commit 4070f7a wrote, with a finished, a running, a queued and a stored job."""

import shutil
from pathlib import Path

from pipeline.jobs.api import Query, State
from tests.support.jobs import ADMIN, Cell, RedisServer

DUMP = Path(__file__).with_name("stored_by_first_release.rdb")


async def test_its_jobs_recipes_and_events_open_whole(tmp_path):
    (tmp_path / "redis").mkdir()
    shutil.copy(DUMP, tmp_path / "redis" / "dump.rdb")
    with RedisServer(tmp_path / "redis", appendonly="no") as server:
        async with Cell(tmp_path, server.settings() | {"prefix": "ringway"}, name="upgraded") as cell:
            running = await cell.reaches("running", "Interrupted", "bake")
            assert ("unknown time" in running.job.reason, running.values["batch"].value) == (True, 7)
            assert cell.writes == []
            jobs = await cell.service.find(ADMIN, Query())
            assert [(job.id, job.state.name) for job in jobs] == [
                ("done", "Ended"),
                ("running", "Interrupted"),
                ("queued", "AllowedToStart"),
                ("stored", "NotAllowedToStart"),
            ]
            assert [job.id for job in await cell.service.find(ADMIN, Query(parameter=("lot", "L-2")))] == ["stored"]
            listed = await cell.service.responses_as_json(ADMIN, None, frozenset(State), 10)
            assert listed == [each.as_json() for each in await cell.service.responses(ADMIN, Query())]
            position, _ = await cell.service.events.cursor("mqtt:gateway")
            assert [event.number for event in await cell.service.events.after(position)] == list(range(1, 9))

            cell.set("oven.temp", 200)
            await cell.call("Resume", "running")
            await cell.reaches("queued", "Ended")
    assert [value for _, value in cell.writes] == [181, 20, 180, 20]
