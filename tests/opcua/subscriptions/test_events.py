import pytest
from asyncua import ua
from asyncua.common.utils import Buffer
from asyncua.ua.ua_binary import struct_from_binary, variant_to_binary

from pipeline.opcua.subscriptions import Event, EventQuery

BASE, ALARM, OTHER = ua.NodeId(ua.ObjectIds.BaseEventType), ua.NodeId(2915), ua.NodeId(2130)
FIELDS = {"Severity": ua.Variant(800), "Message": ua.Variant(ua.LocalizedText("Too hot*")), "A/Id": ua.Variant(True)}
CONDITION = ua.NodeId("hot", 3)
FIELDS |= {"": ua.Variant(CONDITION), "User": ua.Variant("anna")}


@pytest.fixture(params=[lambda variant: variant, variant_to_binary], ids=["variants", "encoded"])
def event(request):
    return Event(ALARM, ua.NodeId("oven", 2), {path: request.param(value) for path, value in FIELDS.items()})


def field(path, type_id=BASE, attribute=ua.AttributeIds.Value):
    return ua.SimpleAttributeOperand(type_id, [ua.QualifiedName(name) for name in path.split("/") if name], attribute)


def element(name, *operands):
    known = ua.SimpleAttributeOperand | ua.ElementOperand
    operands = [each if isinstance(each, known) else ua.LiteralOperand(ua.Variant(each)) for each in operands]
    return ua.ContentFilterElement(ua.FilterOperator[name], operands)


def query(select, where=()):
    return EventQuery(ua.EventFilter(select, ua.ContentFilter(list(where))), lambda a, b: a == b or b == BASE)


SEVERITY, MISSING, NEXT = field("Severity"), field("Missing"), ua.ElementOperand(1)


@pytest.mark.parametrize(
    ("where", "passes"),
    [
        ([], True),
        ([element("OfType", ALARM)], True),
        ([element("OfType", OTHER)], False),
        ([element("InList", field("EventType"), OTHER, ALARM)], True),
        ([element("GreaterThan", SEVERITY, 800)], False),
        ([element("GreaterThanOrEqual", SEVERITY, "800")], True),
        ([element("LessThan", SEVERITY, ALARM)], False),
        ([element("Between", SEVERITY, 500, 900)], True),
        ([element("Like", field("Message"), "T_o [^c]%*")], True),
        ([element("Like", field("Message"), "Too*")], False),
        ([element("IsNull", MISSING)], True),
        ([element("Not", NEXT), element("Equals", MISSING, 1)], False),
        ([element("Not", NEXT), element("Equals", SEVERITY, 1)], True),
        ([element("Or", NEXT, field("A/Id")), element("Equals", MISSING, 1)], True),
        ([element("And", NEXT, field("A/Id")), element("Equals", MISSING, 1)], False),
        ([element("And", NEXT, field("A/Id")), element("Equals", SEVERITY, 800)], True),
    ],
)
def test_where(event, where, passes):
    checked = query([SEVERITY], where)
    assert checked.status == 0
    assert checked.matches(event) is passes


def test_select(event):
    clauses = [
        SEVERITY,
        MISSING,
        field("Severity", OTHER),
        field("", ALARM, ua.AttributeIds.NodeId),
        ua.SimpleAttributeOperand(BASE, [ua.QualifiedName("User")], ua.AttributeIds.Value, "1:2"),
        field("A", BASE, 99),
    ]
    checked = query(clauses)
    fields = struct_from_binary(ua.HistoryEventFieldList, Buffer(checked.select(event))).EventFields
    assert [value.Value for value in fields] == [800, None, None, CONDITION, "nn", None]
    assert [code.name for code in checked.result.SelectClauseResults] == ["Good"] * 5 + ["BadAttributeIdInvalid"]


@pytest.mark.parametrize(
    ("wrong", "name"),
    [
        (element("Not", ua.ElementOperand(0)), "BadFilterOperandInvalid"),
        (element("Equals", 1), "BadFilterOperandCountMismatch"),
        (element("InView", 1), "BadFilterOperatorUnsupported"),
    ],
)
def test_a_wrong_where_clause_is_refused(wrong, name):
    checked = query([SEVERITY], [wrong])
    assert checked.status
    assert checked.result.WhereClauseResult.ElementResults[0].StatusCode.name == name
