import pickle
from typing import get_args

import msgspec
import pytest

from grokstream import (
    Compaction,
    Error,
    Event,
    FileEdit,
    ModelUsage,
    Plan,
    PlanStep,
    Retry,
    RunError,
    RunResult,
    SessionId,
    SubagentEnd,
    SubagentStart,
    Text,
    TextReset,
    Thought,
    ToolCall,
    ToolProgress,
    ToolResult,
    Usage,
    Verification,
    reduce,
)
from tests.support import COUNTS, STREAMS, end

USAGE_WITH_COST = Usage(1, 2, 3, 4, 10, 1, 10**9, 0.1, (ModelUsage("a", 1, 2, 3, 4, 0.1),))
EVENTS = [
    *(Text("a"), SessionId("s"), USAGE_WITH_COST, Error("no", "auth"), Thought("t")),
    *(ToolCall("1", "grep", {"a": 1}, "search"), ToolResult("1", "x"), Plan((PlanStep("p"),))),
    *(TextReset("b"), ToolProgress("1", "x"), FileEdit("1", "a.py", "old", "new"), Retry(2)),
    *(SubagentStart("s"), SubagentEnd("s"), Compaction(9, 1), Verification(True, 1, "ok")),
]


def test_every_event_type_has_a_sample():
    assert set(map(type, EVENTS)) == set(get_args(Event))


@pytest.mark.parametrize("event", EVENTS)
def test_event_is_frozen_and_round_trips_through_pickle_and_json(event):
    assert pickle.loads(pickle.dumps(event)) == event
    assert msgspec.json.decode(msgspec.json.encode(event), type=Event) == event
    with pytest.raises(AttributeError):
        setattr(event, event.__match_args__[0], None)


@pytest.mark.parametrize("name", ["tools", "schema", "unauthorized"])
def test_result_round_trips_through_pickle_and_json(name):
    result = reduce((STREAMS / f"{name}.jsonl").read_bytes())
    assert pickle.loads(pickle.dumps(result)) == result
    assert msgspec.json.decode(msgspec.json.encode(result), type=RunResult) == result


def test_run_error_is_pickled_with_its_result():
    error = pickle.loads(pickle.dumps(RunError("reason", reduce([]))))
    assert str(error) == "reason"
    assert error.result == reduce([])


def test_usage_adds_exactly():
    total = USAGE_WITH_COST + USAGE_WITH_COST + USAGE_WITH_COST
    assert total.cost_usd == 0.3
    assert total.cost_ticks == 3 * 10**9
    assert total.total_tokens == 30
    assert total.reasoning_tokens == 3
    assert [share.model for share in total.models] == ["a"]
    assert total.models[0].output_tokens == 12


def test_sum_with_an_unknown_part_is_unknown():
    assert USAGE_WITH_COST + Usage(1, 1, 1, 1, 4) == Usage(2, 3, 4, 5, 14, None, None, None, ())
    known, unknown = reduce([end(usage=COUNTS)]), reduce([end()])
    assert Usage.total(iter([known, known])).total_tokens == 30
    assert Usage.total([known, unknown, known]) is None
    assert Usage.total([]).total_tokens == 0
