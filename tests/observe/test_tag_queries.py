import asyncio

import numpy as np
import pytest

from pipeline.model.batch import Batch
from pipeline.model.errors import UserError
from pipeline.observe import tags
from pipeline.publisher.hub import Hub
from tests.support.memory_plant import device, plan_of


@pytest.fixture
def queries():
    return tags.TagQueries(
        Hub(plan_of(device("d", {name: {} for name in ("a", "b", "Row[1]")}), device("e", {"a": {}})))
    )


def put(queries, value, *slots):
    batch = Batch.null(np.array(slots), queries.hub.table.types[list(slots)], 0)
    batch.bits[:] = value
    queries.hub.emit(batch)


@pytest.mark.parametrize(("snapshot", "second"), [(True, 1), (False, 2)])
async def test_a_snapshot_is_consistent_across_pages_and_a_live_cursor_is_current(queries, snapshot, second):
    put(queries, 1, 0, 1)
    page = await queries.entries("d.?", 1, snapshot=snapshot)
    put(queries, 2, 0, 1)
    last = await queries.entries("d.?", 1, page["cursor"])
    assert [(e["tag"], e["value"]) for e in page["entries"] + last["entries"]] == [("d.a", 1), ("d.b", second)]
    assert last["cursor"] is None


async def test_brackets_in_a_pattern_are_text_and_a_device_narrows_it(queries):
    assert [e["tag"] for e in (await queries.entries("*Row[1]", 9))["entries"]] == ["d.Row[1]"]
    assert [e["tag"] for e in (await queries.entries("*", 9, device="e"))["entries"]] == ["e.a"]


async def test_snapshots_are_limited_and_expire(queries, monkeypatch):
    monkeypatch.setattr(tags, "SNAPSHOT_SECONDS", 0.0)
    pages = [await queries.entries("*", 1, snapshot=True) for _ in range(tags.MAX_SNAPSHOTS)]
    with pytest.raises(UserError, match="snapshots are open"):
        await queries.entries("*", 1, snapshot=True)
    await asyncio.sleep(0.01)
    with pytest.raises(UserError, match="expired"):
        await queries.entries("*", 1, pages[0]["cursor"])


async def test_changes_are_counted_only_while_someone_looks(queries):
    assert queries.hub.sinks == []
    await queries.sample(1, 2)
    for slots in ((0, 1, 2), (1, 2), (1,)):
        put(queries, 1, *slots)
    sample = await queries.sample(1, 2)
    assert [row["tag"] for row in sample["hottest"]] == ["d.b", "d.Row[1]"]
    assert sample["changes"]["tags"] == 3
    assert (await queries.sample(1, 2))["hottest"] == []
    await queries.end_sampling(1)
    assert queries.hub.sinks == []


async def test_a_name_without_wildcards_is_found_without_a_search(queries, monkeypatch):
    tried = []
    monkeypatch.setattr(tags, "matcher", lambda pattern: lambda name: tried.append(name) or name == "d.Row[1]")
    assert [e["tag"] for e in (await queries.entries("d.Row[1]", 9))["entries"]] == tried == ["d.Row[1]"]
    assert (await queries.entries("d.Row[1]", 9, device="e"))["entries"] == []
    await queries.entries("d.Row[?]", 9)
    assert "e.a" in tried


async def test_a_page_is_filled_from_beyond_the_names_that_are_looked_at_first(queries, monkeypatch):
    monkeypatch.setattr(tags, "_NAMES_A_TURN", 2)
    first = await queries.entries("*.a", 1)
    last = await queries.entries("*.a", 1, first["cursor"])
    assert ([e["tag"] for e in first["entries"] + last["entries"]], last["cursor"]) == (["d.a", "e.a"], None)
    assert (await queries.entries("nothing", 1))["entries"] == []
