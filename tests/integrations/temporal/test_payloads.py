import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.worker import Replayer
from temporalio.worker.workflow_sandbox import SandboxRestrictions

from grokstream import ChangedFile, Changes
from grokstream.integrations.temporal import GrokRequest, GrokResponse
from tests.integrations.temporal.worker import PASSTHROUGH
from tests.integrations.temporal.workflows import (
    ModelNode,
    Plan,
    PlanThenFix,
    RunWithSchemaTypes,
    StructNode,
)
from tests.support import ROOT

FIXTURES = ROOT / "fixtures" / "temporal"


def read_history():
    return WorkflowHistory.from_json("fixture", (FIXTURES / "history.json").read_text())


def decode_payloads(get_payloads, payload_type):
    payloads = [payload for event in read_history().events for payload in get_payloads(event)]
    converter = DataConverter.default.payload_converter
    return converter.from_payloads(payloads, [payload_type] * len(payloads))


async def test_a_history_of_version_0_1_replays():
    result = await Replayer(workflows=[PlanThenFix]).replay_workflow(read_history())
    assert result.replay_failure is None


async def test_payloads_and_stored_results_of_version_0_1_load():
    requests = decode_payloads(
        lambda event: event.activity_task_scheduled_event_attributes.input.payloads, GrokRequest
    )
    plan, fix = decode_payloads(
        lambda event: event.activity_task_completed_event_attributes.result.payloads, GrokResponse
    )
    assert requests == [
        GrokRequest("Plan", workspace=".", schema={"type": "object"}, capture=True),
        GrokRequest("Fix", resume=plan.snapshot, idempotent=True),
    ]
    assert plan.value == {"step_count": 2}
    assert plan.usage.cost_usd == 0.1
    assert plan.cumulative_usage == plan.usage
    assert plan.changes is None
    assert plan.verification is None
    assert (await fix.load(FIXTURES)).answer == "Fixed. " * 150


@pytest.mark.parametrize("data_converter", [DataConverter.default, pydantic_data_converter])
@given(patch=st.binary(), paths=st.lists(st.text()), base_commit=st.none() | st.just("a" * 40))
def test_changes_survive_the_payload_converter(data_converter, patch, paths, base_commit):
    converter = data_converter.payload_converter
    changes = Changes(patch, tuple(ChangedFile(path, "added") for path in paths), base_commit)
    payloads = converter.to_payloads([GrokRequest("Go", schema=Plan, initial_changes=changes)])
    (request,) = converter.from_payloads(payloads, [GrokRequest])
    payloads = converter.to_payloads(
        [GrokResponse("id", None, changes_data=request.initial_changes)]
    )
    (response,) = converter.from_payloads(payloads, [GrokResponse])
    assert response.changes == changes


@pytest.mark.parametrize("restrictions", [PASSTHROUGH, SandboxRestrictions.default])
async def test_a_workflow_can_use_a_type_as_its_schema(queue, kit, restrictions):
    value = {"children": [{"children": []}]}
    kit.add(json.dumps(value), json.dumps(value))
    async with queue.create_worker(kit.grok(), restrictions=restrictions):
        responses = await (await queue.start_workflow(RunWithSchemaTypes)).result()
    assert [response.value for response in responses] == [value, value]


@pytest.mark.parametrize("schema", [Plan, StructNode, ModelNode])
def test_a_generated_schema_has_the_object_at_its_root(schema):
    assert GrokRequest("Go", schema=schema).schema["type"] == "object"


@pytest.mark.parametrize("fields", [{"schema": "{}"}, {"initial_changes": b"diff"}], ids=str)
def test_a_field_of_the_wrong_type_is_named(fields):
    (name,) = fields
    with pytest.raises(TypeError, match=f"`{name}` must be"):
        GrokRequest("Go", **fields)
