import asyncio
import json
import math
import time
from unittest import mock

import numpy as np
import pytest

from pipeline.config.load import load_plan
from pipeline.config.sections.alarms import AlarmSettings
from pipeline.expressions.formulas import Formulas
from pipeline.logic.alarms import Condition, Refusal, monitor
from pipeline.logic.alarms.detector import Detector
from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.errors import UserError
from pipeline.model.status import UNCERTAIN_SUB_NORMAL
from tests.support.alarms import DEVICE, OPERATOR, publisher, write_config
from tests.support.gateway import eventually
from tests.support.recorder import Recorder

HOT = "alarms:\n  hot: {when: d.a > 50, severity: 800, message: 'At {d.a:.1f} in {d.label}'}\n"
CNC = "devices: {mill: {driver: focas, library: unused.so, host: 127.0.0.1, tags: {alarms: {address: alarms}}}}\n"


def acknowledge(condition):
    return condition.acknowledge(condition.event_id, "seen")


async def refusal(p, action, identity=OPERATOR):
    with pytest.raises(Refusal) as refused:
        await p.alarms.act(identity, "hot", action)
    return str(refused.value)


async def test_life_of_an_alarm(tmp_path):
    async with publisher(tmp_path, HOT) as p:
        p.set(a=20, label="oven")
        p.set(a=60)
        p.set(a=70)
        first = json.loads(json.dumps(p.alarms.listed["hot"]))
        assert (first["message"], first["severity"], first["tags"]) == ("At 60.0 in oven", 800, ["d.a", "d.label"])
        p.set(a=20)
        assert p.alarms.state()["alarms"]["unacknowledged"] == 1
        assert [type(row["shelving"]) for row in p.alarms.state()["alarms"]["list"]] == [str]  # it is pickled
        p.set(a=60)
        assert await refusal(p, lambda c: c.acknowledge(first["event_id"], None)) == "BadEventIdUnknown"
        await p.alarms.act(OPERATOR, "hot", acknowledge)
        assert await refusal(p, acknowledge) == "BadConditionBranchAlreadyAcked"
        p.set(a=20)
        assert p.changes() == ["raised", "cleared", "raised", "acknowledged", "cleared"]
        assert not p.alarms.listed


async def test_confirm_keeps_it_listed(tmp_path):
    async with publisher(tmp_path, "alarms: {hot: {when: d.run, confirm: true}}") as p:
        p.set(run=True)
        p.set(run=False)
        await p.alarms.act(OPERATOR, "hot", acknowledge)
        assert p.alarms.listed["hot"]["message"] == "hot"
        await p.alarms.act(OPERATOR, "hot", lambda c: c.confirm(c.event_id, None))
        assert not p.alarms.listed


@pytest.mark.parametrize(("code", "value"), [(status.BAD_TIMEOUT, None), (status.UNCERTAIN, 0), (0, float("nan"))])
async def test_an_input_that_is_not_good_never_clears(tmp_path, code, value):
    async with publisher(tmp_path, HOT) as p:
        p.set(code, a=value)
        p.set(a=60)
        p.set(code, a=value)
        assert p.alarms.listed["hot"]["active"]
        assert p.alarms.listed["hot"]["quality"] == (code or status.BAD_OUT_OF_RANGE)
        p.set(a=0)
        assert p.changes() == ["quality"] * (not code) + ["raised", "quality", "cleared"]


async def test_limits_and_hysteresis(tmp_path):
    config = (
        "alarms: {t: {value: d.a, low_low: 0, low: 10, high: 80, high_high: 90, hysteresis: 2, outer_severity: 900}}"
    )
    async with publisher(tmp_path, config) as p:
        limits = []
        for value in (50, 80, 81, 79, 91, 89, 88, 78, 10, 9, 11, -1, 1, 2, 12, 95, -5):
            p.set(a=value)
            limits.append(p.alarms.conditions["t"].level)
        assert limits == [0, 0, 1, 1, 2, 2, 1, 0, 0, -1, -1, -2, -2, -1, 0, 2, -2]
        told = [(event["change"], event["limit"], event["severity"]) for event in p.events[:3]]
        assert told == [("raised", "high", 500), ("raised", "high_high", 900), ("eased", "high", 500)]


@pytest.mark.parametrize(
    ("when", "values"), [("d.a > 50", (50, 51, 46, 45)), ("d.a >= 50", (49, 50, 46, 44)), ("d.a <= 5", (6, 5, 9, 11))]
)
async def test_hysteresis_of_a_comparison(tmp_path, when, values):
    async with publisher(tmp_path, f"alarms: {{t: {{when: {when}, hysteresis: 5}}}}") as p:
        for value, active in zip(values, (False, True, True, False), strict=True):
            p.set(a=value)
            assert p.alarms.conditions["t"].active == active


def test_delays():
    settings = AlarmSettings(value="x", high=10, high_high=20, on_delay=5, off_delay=3)
    detector = Detector([settings], [(-np.inf, -np.inf, 10, 20)])

    def level(now, value, code=status.GOOD):
        detector.expire(now)
        detector.update(np.array([0]), np.array([float(value)]), np.array([code], np.uint32), now)
        return detector.level[0]

    assert [level(0, 15), level(4, 0), level(6, 15), level(9, 25), level(10, 15), level(11, 15)] == [0, 0, 0, 0, 0, 1]
    assert [level(12, 0), level(14, 0, status.BAD), level(20, 0), level(22, 0), level(23, 0)] == [1, 1, 1, 1, 0]


async def test_a_delay_ends_with_no_further_batch_and_outlasts_a_reload(tmp_path):
    config = "alarms:\n  hot: {when: d.a > 50, on_delay: 200ms}\n"
    async with publisher(tmp_path, config) as p:
        p.set(a=60)
        assert not p.events
        await p.reload(config + "  other: {when: d.run}")
        assert await eventually(p.changes) == ["raised"]


async def test_disable_and_shelve(tmp_path):
    async with publisher(tmp_path, HOT) as p:
        await p.alarms.act(OPERATOR, "hot", Condition.disable)
        p.set(a=60)
        assert await refusal(p, acknowledge) == "BadConditionDisabled"
        await p.alarms.act(OPERATOR, "hot", Condition.enable)
        assert await refusal(p, lambda c: c.shelve(time.time_ns(), 1e9)) == "BadShelvingTimeOutOfRange"
        await p.alarms.act(OPERATOR, "hot", lambda c: c.shelve(time.time_ns()))
        assert await refusal(p, lambda c: c.shelve(time.time_ns())) == "BadConditionAlreadyShelved"
        p.set(a=0)
        assert await refusal(p, Condition.unshelve) == "BadConditionNotShelved"
        await p.alarms.act(OPERATOR, "hot", lambda c: c.shelve(time.time_ns(), 0.05))
        await eventually(lambda: p.events[-1]["shelving"] == "unshelved")
        assert p.changes() == ["disabled", "raised", "shelved", "cleared", "shelved", "unshelved"]


async def test_rights_cover_every_tag_that_it_shows(tmp_path):
    async with publisher(tmp_path, HOT) as p:
        p.set(a=60)
        for identity in (Identity("x", Role.READ, "test"), Identity("x", Role.ADMIN, "test", ("d.a",))):
            assert await refusal(p, acknowledge, identity) == "BadUserAccessDenied"
        await p.alarms.act(Identity("x", Role.WRITE, "test", ("d.*",)), "hot", acknowledge)
        assert p.events[-1]["user"] == "x"


async def test_state_survives_a_restart(tmp_path):
    async with publisher(tmp_path, HOT) as p:
        p.set(a=60)
        await p.alarms.act(OPERATOR, "hot", acknowledge)
        await p.alarms.act(OPERATOR, "hot", lambda c: c.shelve(time.time_ns(), 3600))
        before = p.alarms.listed["hot"]
    async with publisher(tmp_path, HOT) as p:
        assert p.alarms.listed["hot"]["quality"] == status.BAD_WAITING_FOR_INITIAL_DATA
        p.set(a=60)
        assert p.changes() == ["quality", "quality"]
        assert {key for key in before if p.alarms.listed["hot"][key] != before[key]} == {"event_id", "time", "change"}
        p.set(a=0)
        assert not p.alarms.listed


async def test_reloads(tmp_path):
    async with publisher(tmp_path) as p:
        p.set(a=60)
        await p.reload(HOT)
        await p.alarms.act(OPERATOR, "hot", acknowledge)
        await p.reload(HOT.replace("50", "55"), DEVICE.replace("hr0", "hr100"))
        p.set(a=56)
        assert p.alarms.listed["hot"]["acknowledged"]
        await p.reload("")
        assert p.changes() == ["raised", "acknowledged", "quality", "revised", "quality", "removed"]
        assert not p.alarms.listed
        assert not p.hub.sinks


async def test_a_flood_is_told_in_turns_with_the_values_of_its_time(tmp_path):
    config = "alarms:\n" + "".join(f"  a{n}: {{when: d.a > {n}, message: '{{d.a}}'}}\n" for n in range(300))
    async with publisher(tmp_path, config) as p:
        with mock.patch.object(Condition, "move", autospec=True, side_effect=Condition.move) as python_work:
            p.set(a=-1)
            p.set(a=-2)
            await asyncio.sleep(0)
            assert not python_work.called
            p.set(a=1000)
            p.set(a=-1)
            assert not p.events
            await eventually(lambda: len(p.events) == 600)
            assert python_work.called
        assert {event["message"] for event in p.events} == {"1000"}
        assert p.changes() == ["raised"] * 300 + ["cleared"] * 300
        with mock.patch.object(monitor, "MAX_BACKLOG", 0):
            for value in (1000, -1) * 10:
                p.set(a=value)
        await eventually(lambda: not p.alarms._monitor._backlog)
        assert 600 <= len(p.events) <= 1200
        assert p.alarms.state()["alarms"]["active"] == 0


async def test_cnc_alarms(tmp_path):
    async with publisher(tmp_path, device=CNC) as p:
        p.set(alarms="OT0500(X): OVER TRAVEL\nSV0401: V READY: OFF")
        p.set(status.BAD_NO_COMMUNICATION, alarms=None)
        assert p.changes() == ["raised", "raised", "quality", "quality"]
        await p.alarms.act(OPERATOR, "mill.alarms.OT0500(X)", acknowledge)
    async with publisher(tmp_path, device=CNC) as p:
        p.set(alarms="SV0401: V READY: OFF")
        listed = [(name, event["message"], event["active"]) for name, event in p.alarms.listed.items()]
        assert listed == [("mill.alarms.SV0401", "SV0401: V READY: OFF", True)]
        await p.reload("", DEVICE)
        assert not p.alarms.listed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("severity: 5", "needs either"),
        ("value: d.a", "needs either"),
        ("when: d.run, high: 5", "needs either"),
        ("value: d.a, high: 5, low: 6", "`low` must be below `high`"),
        ("value: d.a, high: 6, low: 5, hysteresis: 1", "less than the gap"),
        ("when: d.run, hysteresis: 1", "one comparison"),
        ("when: d.a", "gives a float"),
        ("when: 1 > 0", "must depend on a tag"),
        ("value: d.label, high: 1", "gives text"),
        ("when: d.run, message: '{d.nope}'", "no tag 'd.nope'"),
    ],
)
def test_mistakes_name_their_line(tmp_path, keys, message):
    with pytest.raises(UserError, match=rf"gateway.yaml:16\b.*{message}"):
        load_plan(write_config(tmp_path, f"alarms:\n  x: {{{keys}}}"))


@pytest.mark.parametrize(
    "when", ["d.a > 50 or d.b > 50", "d.b > 50 or d.a > 50", "d.label == 'jam' or d.a > 50", "d.u > 5 or d.a > 50"]
)
async def test_a_lost_input_does_not_hide_a_cause_that_is_certain(tmp_path, when):
    async with publisher(tmp_path, f"alarms:\n  hot:\n    when: {when}") as p:
        p.set(status.BAD_NO_COMMUNICATION, b=None, label=None, u=None)
        p.set(a=20)
        assert not p.events
        p.set(a=60)
        assert p.alarms.listed["hot"]["quality"] == UNCERTAIN_SUB_NORMAL
        p.set(a=20)
        assert (p.changes(), p.alarms.listed["hot"]["quality"]) == (["raised", "quality"], status.BAD_NO_COMMUNICATION)
        p.set(b=0, label="", u=0)
        assert p.changes() == ["cleared"]


@pytest.mark.parametrize("when", ["d.b < 5 or d.a > 99", "d.b < 5 and d.a > 50", "not (d.run and d.a > 50)"])
async def test_a_lost_input_is_never_taken_for_zero(tmp_path, when):
    async with publisher(tmp_path, f"alarms: {{hot: {{when: {when}}}}}") as p:
        p.set(status.BAD_NO_COMMUNICATION, b=None, run=None)
        p.set(a=60)
        assert not p.events
        p.set(b=0, run=False)
        assert p.changes() == ["raised"]


async def test_a_fault_does_not_hide_a_cause_that_is_certain(tmp_path):
    async with publisher(tmp_path, "alarms: {hot: {when: d.a / d.b > 2 or d.run}}") as p:
        p.set(a=1, b=0, run=True)
        p.set(run=False)
        assert p.changes() == ["raised", "quality"]


async def test_an_uncertain_value_can_only_make_it_worse(tmp_path):
    async with publisher(tmp_path, "alarms: {t: {value: d.a, high: 80, high_high: 90}}") as p:
        for value, level in [(50, 0), (85, 1), (50, 1), (95, 2), (85, 2)]:
            p.set(status.UNCERTAIN, a=value)
            assert p.alarms.conditions["t"].level == level


async def test_a_reload_rebuilds_only_for_a_tag_that_a_rule_uses(tmp_path):
    config = "calculated: {c: {expression: d.a * 2}}\nalarms: {hot: {when: c > d.n}}"
    async with publisher(tmp_path, config) as p:
        with mock.patch.object(Formulas, "__init__", autospec=True, side_effect=Formulas.__init__) as built:
            await p.reload(config + "\naliases: {p/a: d.a}", DEVICE.replace("hr4,", "hr200,"))
            p.set(a=60, b=1, n=50)
            assert (built.call_count, p.get("c"), p.changes()) == (0, 120, ["raised"])
            await p.reload(config, DEVICE.replace("hr0", "hr100").replace("hr8", "hr108"))
            assert built.call_count == 2


async def test_a_reload_revises_a_listed_alarm(tmp_path):
    async with publisher(tmp_path, HOT) as p:
        p.set(a=60, label="secret")
        await p.alarms.act(OPERATOR, "hot", acknowledge)
        await p.reload("alarms: {hot: {when: d.a > 50, severity: 900, message: 'Now {d.a}'}}")
        shown = [p.alarms.listed["hot"][key] for key in ("message", "severity", "tags", "acknowledged")]
        assert shown == ["Now 60", 900, ["d.a"], True]


async def test_setting_the_clock_does_not_end_a_shelf(tmp_path):
    async with publisher(tmp_path, HOT) as p:
        await p.alarms.act(OPERATOR, "hot", lambda c: c.shelve(time.time_ns(), 3600))
        with mock.patch.object(time, "time_ns", return_value=time.time_ns() + 7200 * 10**9):
            p.set(a=60)
            await asyncio.sleep(0.05)
        assert p.changes() == ["shelved", "raised"]


@pytest.mark.parametrize(
    ("alarm", "sign"),
    [
        ("{value: d.a, high: 80}", 1),
        ("{value: d.a * 1.8 + 32, low: 5}", -1),
        ("{when: d.a > 80, hysteresis: 2}", 1),
        ("{when: d.a > 80 and d.label == 'on'}", 1),
    ],
)
async def test_infinity_is_past_any_limit_and_nan_is_told(tmp_path, alarm, sign):
    async with publisher(tmp_path, f"alarms:\n  hot: {alarm}") as p:
        p.hub.stream.subscribe(recorder := Recorder())
        for value in (20, math.nan, 21, -sign * math.inf, sign * math.inf):
            p.set(a=value, label="on")
    told = [(event["change"], status.name_of(event["quality"])) for event in recorder.alarms]
    assert told == [("quality", "BadOutOfRange"), ("quality", "Good"), ("raised", "Good")]
