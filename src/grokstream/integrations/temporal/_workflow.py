"""The call that a workflow makes."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from ._payloads import MAX_PAYLOAD_SIZE, GrokRequest, GrokResponse

ACTIVITY_NAME = "run_grok"


async def run_grok(request: GrokRequest | str, **options: Any) -> GrokResponse:
    """Run a request from a workflow. `options` are passed to `workflow.execute_activity`.

    By default there are at most five attempts of one hour each, the heartbeat timeout is 20 s, and
    a cancelled workflow waits until the CLI has exited.
    """
    defaults: dict[str, Any] = {
        "start_to_close_timeout": timedelta(hours=1),
        "heartbeat_timeout": timedelta(seconds=20),
        "retry_policy": RetryPolicy(maximum_attempts=5),
        "cancellation_type": workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    }
    request = GrokRequest(request) if isinstance(request, str) else request
    if isinstance(request.initial_changes, dict):
        _check_request_size(request)
    response: GrokResponse = await workflow.execute_activity(
        ACTIVITY_NAME, request, result_type=GrokResponse, **defaults | options
    )
    return response


def _check_request_size(request: GrokRequest) -> None:
    size = workflow.payload_converter().to_payloads([request])[0].ByteSize()
    if size > MAX_PAYLOAD_SIZE:
        raise ApplicationError(
            f"With `initial_changes`, the request has {size / 1e6:.1f} MB, which exceeds "
            "Temporal's payload limit of 2 MB. Pass the response of a worker that has `storage`.",
            type="overflow",
            non_retryable=True,
        )
