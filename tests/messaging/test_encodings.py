"""The pure parts: values, topics, CloudEvents, RPC framing and the queues."""

import asyncio
import json

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.commands import jobs as job_commands
from pipeline.commands.refusal import Refusal
from pipeline.commands.values import TURN_BYTES, built_sizes, from_plain, is_small, native_values
from pipeline.formats.decimals import singles_as_meant
from pipeline.formats.plain import json_texts, plain_value
from pipeline.messaging.dirty_tags import DirtyTagQueue, tag_filter
from pipeline.messaging.events import Event
from pipeline.messaging.mqtt.inbox import Inbox
from pipeline.messaging.rpc.framing import Framer
from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.table import TagTable
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import ARRAY, DataType, to_bits
from pipeline.mqtt.message import FORBIDDEN
from pipeline.mqtt.topics import Topics
from tests.support.gateway import eventually


def test_floats_have_numpys_shortest_digits():
    random = np.random.default_rng(1)
    edges = np.concatenate([2.0 ** np.arange(-149, 128), 10.0 ** np.arange(-44, 39)]).astype("f4").view("u4")
    bits = np.concatenate([random.integers(0, 2**32, 200_000, "u4"), edges, edges - 1, edges + 1])
    singles = np.concatenate([bits.view("f4"), np.arange(-20_000, 20_000, dtype="f4") / 100])
    np.testing.assert_array_equal(singles_as_meant(singles), [float(str(single)) for single in singles])
    for few in np.array_split(np.append(edges, np.array([0x7F800000, 0x7F800001, 0x80000000], "u4")).view("f4"), 150):
        np.testing.assert_array_equal(singles_as_meant(few), [float(str(single)) for single in few])


def mixed_batch():
    random, codes, bits, boxed = np.random.default_rng(2), [], [], {}
    for kind in set(DataType) - {DataType.UNKNOWN, DataType.STRING}:
        values = np.frombuffer(random.bytes(40 * kind.dtype.itemsize), kind.dtype).copy()
        if kind is DataType.BOOL:
            values = random.random(40) < 0.5
        elif kind.is_float:
            values[:6] = np.nan, np.inf, -np.inf, -0.0, 0.7, 1e22
        elif kind.dtype.itemsize == 8:
            values[:3] = 2**53 - 1, 2**53, np.iinfo(kind.dtype).max
        boxed[len(codes)] = values[:8]
        codes += [kind | ARRAY] + [kind] * 40
        bits += [0, *to_bits(values).tolist()]
    boxed |= {len(codes): 'a "Tür",\n', len(codes) + 1: np.array(["a,b", ""], object)}
    codes, bits = [*codes, DataType.STRING, DataType.STRING | ARRAY, 0], [*bits, 0, 0, 0]
    slots = np.arange(len(codes))
    quality = np.where(slots % 17 == 5, status.BAD_TIMEOUT, np.where(slots % 13 == 0, status.UNCERTAIN, 0))
    times = 1_900_000_000_123_456_789 + slots // 7 * 1001
    return Batch(slots, np.array(codes, "u1"), np.array(bits, "u8"), quality.astype("u4"), times, boxed)


def test_columns_have_the_plain_form_of_each_value():
    batch = mixed_batch()
    texts, sizes = json_texts(batch)
    expected = [plain_value(batch.value(row), int(batch.types[row])) for row in range(len(batch))]
    assert repr(list(map(json.loads, texts))) == repr(expected)
    assert sizes.tolist() == list(map(len, texts))


def test_native_values_survive_messagepack():
    batch = mixed_batch()
    for row, value in enumerate(msgpack.unpackb(msgpack.packb(native_values(batch)))):
        code = int(batch.types[row])
        value = np.array(value, object) if isinstance(value, list) else value
        assert repr(plain_value(value, code)) == repr(plain_value(batch.value(row), code))


def test_only_the_types_that_are_sent_as_text_are_read_from_text():
    assert from_plain(["-9007199254740993"], DataType.INT64 | ARRAY) == [-9007199254740993]
    assert from_plain("1970-01-01T01:00:01+01:00", DataType.DATETIME) == 10**9
    for text, code in (("5", DataType.INT16), ("1_0", DataType.INT64), ("2030-01-01T00:00", DataType.DATETIME)):
        assert from_plain(text, code) == text


@settings(derandomize=True, deadline=None)
@given(st.text("ab/+#%_2F\0\x85\ufeff\uffffü", min_size=1), st.text("a/+#"), st.integers(1, 3))
def test_no_name_changes_what_a_topic_means(subject, discriminator, levels):
    topics = Topics("a/b", levels)
    topic = topics.of("data", subject, discriminator)
    assert not {"+", "#"} & set(topic) and not FORBIDDEN.search(topic)
    assert topics.parse(topic) == (subject, discriminator, "data")


GOOD = {"specversion": "1.0", "id": "1", "source": "/mes", "type": "t"}


def test_both_modes_give_one_event():
    binary = Event.decode(GOOD, "application/json", b'\xef\xbb\xbf{"a": 1}')
    assert binary.data == {"a": 1}
    for data in ({"data": {"a": 1}}, {"data_base64": "eyJhIjogMX0="}):
        for content_type in ("application/cloudevents+json; charset=utf-8", ""):
            assert Event.decode({}, content_type, json.dumps(GOOD | data).encode()) == binary


@pytest.mark.parametrize(
    "wrong", [{"id": ""}, {"id": 5}, {"id": "a\0"}, {"specversion": "0.3"}, {"expirytime": "2030-01-01T00:00:00"}]
)
def test_wrong_attributes_are_named(wrong):
    with pytest.raises(Refusal, match=next(iter(wrong))):
        Event.structured(GOOD | wrong)


def test_calls_are_found_however_the_stream_is_cut():
    stream = b"".join(msgpack.packb([0, number, "read", [["x" * 300]]]) for number in range(20))
    for step in (1, 7, 10_000):
        framer = Framer(400)
        calls = [call for at in range(0, len(stream), step) for call in framer.feed(stream[at : at + step])]
        assert [(call.id, call.parameters) for call in calls] == [(number, [["x" * 300]]) for number in range(20)]


@pytest.mark.parametrize(
    "stream",
    [b"GET / HTTP/1.1", b"\xc1", b"\x91" * 1500, b"\xdd\x7f\xff\xff\xff" + bytes(3000), msgpack.packb({1: 2})],
    ids=["http", "reserved", "deep", "endless", "map"],
)
def test_a_stream_that_cannot_go_on_is_refused(stream):
    with pytest.raises(Refusal):
        list(Framer(2000).feed(stream))


def test_status_tags_pass_only_by_name():
    names = ["a.x", "a.secret", "a._status.connected", "b._status.connected"]
    assert list(filter(tag_filter(["*"]), names)) == ["a.x", "a.secret"]
    assert list(filter(tag_filter(["a._status.*"]), names)) == ["a._status.connected"]
    assert list(filter(tag_filter(["a.s*", "b.*", "a._status.*"]), names)) == ["a.secret", "a._status.connected"]
    assert list(filter(tag_filter(["*x"], ["b._status.connected"]), names)) == ["a.x", "b._status.connected"]
    assert list(filter(tag_filter([], ["a.x"]), names)) == ["a.x"]


def test_a_reply_is_charged_for_each_character_and_element():
    types = [DataType.INT16, DataType.STRING, DataType.STRING, ARRAY | DataType.INT16, ARRAY | DataType.STRING]
    batch = Batch.null(np.arange(5), np.array(types, np.uint8), status.GOOD)
    batch.status[2] = status.BAD_NO_COMMUNICATION
    batch.boxed = {1: "abc", 3: np.zeros(4, np.int16), 4: np.array(["ab", "cde"], object)}
    assert (built_sizes(batch) - 250).tolist() == [0, 2 * 3, 0, 40 * 4, 40 * 2 + 2 * 5]


@pytest.mark.parametrize(
    ("code", "value", "rows", "small"),
    [
        (DataType.INT32, None, 256, True),
        (DataType.INT32, None, 3000, False),
        (DataType.STRING, "x" * 16, 256, True),
        (DataType.INT16 | ARRAY, np.zeros(4000, np.int16), 1, True),
        (DataType.INT16 | ARRAY, np.zeros(4000, np.int16), 4, False),
        (DataType.STRING | ARRAY, np.array(["x" * 2**18], object), 1, False),
    ],
    ids=range(6),
)
def test_a_reply_that_goes_uncounted_fits_one_turn_however_often_it_names_a_tag(code, value, rows, small):
    batch = Batch.null(np.zeros(rows, np.intp), np.full(rows, code, np.uint8), status.GOOD)
    batch.boxed = {} if value is None else {0: value}
    assert is_small(batch) == (built_sizes(batch).sum() <= TURN_BYTES) == small


async def test_a_slow_consumer_gets_the_latest_value_once():
    table, slots = TagTable(), np.arange(3)
    table.grow(3)
    table.define(slots, "d.", [Tag(name, "", TagSpec(DataType.INT32)) for name in "abc"])
    changes = DirtyTagQueue(table, lambda name: name != "d.b")
    await changes.judge()
    for value in range(100):
        batch = Batch.null(slots, table.types[slots], status.GOOD)
        batch.bits[:] = value
        table.apply(batch)
        changes.notice(batch)
    assert (changes.waiting, changes.coalesced) == (2, 198)
    batch = await changes.take()
    assert (batch.slots.tolist(), batch.bits.tolist(), changes.waiting) == ([0, 2], [99, 99], 0)


async def test_tags_that_are_named_are_not_searched_for_but_later_ones_are():
    table, judged = TagTable(), []
    table.grow(3)
    table.define(np.arange(3), "d.", [Tag(name, "", TagSpec(DataType.INT32)) for name in "abc"])
    table.status[:] = status.GOOD
    changes = DirtyTagQueue(table, judged.append)
    changes.only(np.array([2, 2]))
    assert (changes.names((await changes.take()).slots), judged) == (["d.c"], [])
    table.grow(4)
    table.define(np.array([3]), "d.", [Tag("new", "", TagSpec(DataType.INT32))])
    changes.follow(np.array([3]))
    await changes.judge()
    assert judged == ["d.new"]


async def test_five_subjects_run_at_once_and_each_in_order():
    inbox, gate, begun = Inbox(5, 16), asyncio.Event(), []

    def work(*mark):
        async def run():
            begun.append(mark)
            await gate.wait()

        return run

    assert all(inbox.put(subject, work(subject, turn)) for subject in "abcdefgh" for turn in (0, 1))
    assert not inbox.put("a", work("a", 2))
    await eventually(lambda: begun)
    assert begun == [(subject, 0) for subject in "abcde"]
    gate.set()
    await inbox.idle.wait()
    assert all([turn for name, turn in begun if name == subject] == [0, 1] for subject in "abcdefgh")


@pytest.mark.parametrize(
    ("order", "small"),
    [
        ({"id": "A1", "parameters": {"temp": 180}}, True),
        ({"materials": [{"lot_id": "a"}] * 500}, False),
        ({"id": "x" * 10**5}, False),
    ],
)
def test_only_a_large_job_order_is_read_on_a_thread(order, small):
    assert job_commands._is_small(order) == small
