"""Carries out scenarios through the public API, and records what is wrong with their results."""

import asyncio
import contextlib
import json
import weakref
from collections import Counter

import anyio
import psutil

from grokstream import Budget, Hooks, RunError

from .scenario import SoakError, find_result_faults

_SCENARIO_TIMEOUT = 180


class Observer:
    def __init__(self, results):
        self.on_result = results.append

    def on_event(self, event):
        pass


def double_number(number: int) -> int:
    """Return twice the number."""
    return 2 * number


async def allow_call(*_):
    await anyio.sleep(0.002)


def raise_error(*_):
    raise SoakError


class Driver:
    """Drives the scenarios of one event loop. The warm ones share `agent`.

    Attributes:
        live_settings: The `Grok` of each scenario, for as long as anything references it.
    """

    def __init__(self, grok, agent, model, stand_in, snapshot):
        self.faults = []
        self.outcome_counts = Counter()
        self.live_settings = weakref.WeakValueDictionary()
        self._grok, self._agent, self._model = grok, agent, model
        self._stand_in, self._snapshot = stand_in, snapshot
        self._warm_kill_count = 0

    async def run_scenario(self, scenario):
        self._model.runs.update((run.index, run) for run in scenario.runs)
        try:
            with anyio.fail_after(_SCENARIO_TIMEOUT):
                await self._run_on_target(scenario)
        except Exception as error:
            self._add_fault(scenario, scenario.runs[0], f"the scenario raised {error!r}")

    async def _run_on_target(self, scenario):
        observed = {run.prompt: [] for run in scenario.runs}
        settings, first_run = _build_settings(scenario, observed), scenario.runs[0]
        options = {"fork": self._snapshot} if "fork" in scenario.features else {}
        if scenario.target in ("warm", "conversation"):
            client = self._agent.replace(**settings)
            self.live_settings[first_run.index] = client.grok
        else:
            settings["env"] = {"SOAK_OWNER": first_run.prompt}
            settings["protocol"] = "acp" if scenario.target == "acp" else "headless"
            if scenario.target == "stand-in":
                settings["executable"] = self._stand_in
                settings["env"] |= _build_stand_in_environment(first_run)
            client = self.live_settings[first_run.index] = self._grok.replace(**settings)
        async with contextlib.AsyncExitStack() as stack:
            if scenario.target == "conversation":
                client = await stack.enter_async_context(client.conversation(**options))
                options = {}
            for run in scenario.runs:
                kill_count = self._warm_kill_count
                result = await self._end_run(scenario, run, client, options)
                was_cli_killed = scenario.target in ("warm", "conversation") and (
                    self._warm_kill_count != kill_count
                )
                self._check_run(scenario, run, result, observed[run.prompt], was_cli_killed)

    def _check_run(self, scenario, run, result, observed_results, was_cli_killed):
        if len(observed_results) > 1:
            self._add_fault(scenario, run, "the observer received several results")
        result = result or next(iter(observed_results), None)
        self.outcome_counts["no result" if not result else "ok" if result.ok else "failed"] += 1
        for fault in find_result_faults(scenario, run, result, was_cli_killed) if result else ():
            self._add_fault(scenario, run, fault)

    def _add_fault(self, scenario, run, description):
        labels = [scenario.target, run.ending, *sorted(scenario.features)]
        self.faults.append(f"run {run.index} ({', '.join(labels)}): {description}")

    async def _end_run(self, scenario, run, client, options):
        """Return the result, or `None` if the ending gives the caller none."""
        match run.ending:
            case "cancel scope":
                async with _call_on_trigger(run, (scope := anyio.CancelScope()).cancel):
                    with scope:
                        return await _finish_run(run, client, options)
            case "Task.cancel":
                task = asyncio.create_task(_finish_run(run, client, options))
                async with _call_on_trigger(run, lambda: _cancel_repeatedly(task, run)):
                    await asyncio.wait([task])
                return None if task.cancelled() else task.result()
            case "closed stream":
                async with client.stream(run.prompt, **options) as stream:
                    await _wait_for_trigger(run)
                return stream.result
            case "dropped stream":
                stream = await client.stream(run.prompt, **options).__aenter__()
                await _wait_for_trigger(run)
                del stream
            case "on_event raises":
                with contextlib.suppress(SoakError):
                    return await client.run(run.prompt, on_event=raise_error, **options)
            case "interrupt":
                async with client.stream(run.prompt, check=False) as stream:
                    async with _call_on_trigger(run, client.interrupt):
                        run.events = [event async for event in stream]
                    return stream.result
            case "killed CLI":
                async with _call_on_trigger(run, lambda: self._kill_cli(scenario, run)):
                    return await _finish_run(run, client, options)
            case _:
                return await _finish_run(run, client, options)
        return None

    async def _kill_cli(self, scenario, run):
        """A CLI is the child of a supervisor, which is a child of this process."""
        is_warm = scenario.target in ("warm", "conversation")
        owner = "agent" if is_warm else run.prompt
        while True:  # The CLI may not have started, and an endless run ends in no other way.
            for supervisor in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    for process in supervisor.children():
                        if process.environ().get("SOAK_OWNER") == owner:
                            self._warm_kill_count += is_warm
                            process.kill()
            await anyio.sleep(2)


def _build_settings(scenario, observed):
    features, ending = scenario.features, scenario.runs[0].ending
    is_editing = scenario.has_verify or "worktree" in features
    path = scenario.check_path
    settings_by_name = {
        "observer": {"observer": lambda _, prompt: Observer(observed[prompt])},
        "worktree": {"worktree": True},
        "verify function": {"verify": lambda cwd: (cwd / path).read_text() == "right" or "Wrong"},
        "verify command": {"verify": f"grep right {path}"},
        "shell": {"permissions": "full"},
        "sandbox": {"permissions": "execute"},
        "function": {"functions": [double_number]},
        "approve": {"approve": lambda _: True},
        "hooks": {"hooks": Hooks(allow_call, raise_error, allow_call)},
        "question": {"on_question": lambda _: "Yes"},
        "unreached budget": {"budget": Budget(cost_usd=1)},
        "timeout": {"timeout": scenario.timeout},
        "idle_timeout": {"idle_timeout": scenario.timeout},
        "hook raises": {"hooks": Hooks(raise_error, raise_error, raise_error)},
        "budget": {"budget": Budget(total_tokens=1)},
    }
    settings = {"permissions": "edit" if is_editing else "read"}
    for name, values in settings_by_name.items():
        settings |= values if name in features or name == ending else {}
    return settings


def _build_stand_in_environment(run):
    [reply] = run.served = run.replies
    lines = [{"type": "text", "data": text} for text in reply.text]
    if reply.status != 200:
        lines = [{"type": "error", "message": reply.text}]
    elif not run.is_endless:
        usage = {
            "input_tokens": reply.usage.input,
            "cache_read_input_tokens": reply.usage.cached,
            "output_tokens": reply.usage.output,
        }
        end = {"usage": usage, "total_cost_usd_ticks": reply.usage.cost_ticks}
        lines.append({"type": "end", "stopReason": "end_turn", **end})
    output = "\n".join(map(json.dumps, lines))
    return {"SOAK_OUTPUT": output, "SOAK_LAST_COMMAND": "wait" if run.is_endless else "true"}


async def _finish_run(run, client, options):
    try:
        if not run.is_streamed:
            return await client.run(run.prompt, **options)
        async with client.stream(run.prompt, check=False, activity=True, **options) as stream:
            run.events = [event async for event in stream]
        return stream.result
    except RunError as error:
        return error.result


async def _wait_for_trigger(run):
    request_count, delay = run.trigger
    with anyio.move_on_after(10):  # The run can have failed with its CLI.
        while len(run.served) < request_count:
            await anyio.sleep(0.003)
    await anyio.sleep(delay)


@contextlib.asynccontextmanager
async def _call_on_trigger(run, function):
    """Call `function`, unless the block ends first."""

    async def wait_and_call():
        await _wait_for_trigger(run)
        if awaitable := function():
            await awaitable

    async with anyio.create_task_group() as group:
        group.start_soon(wait_and_call)
        yield
        group.cancel_scope.cancel()


async def _cancel_repeatedly(task, run):
    """The later cancellations interrupt the clean-up."""
    for delay in (0, 0.001, 0.01)[: run.index % 4]:
        task.cancel()
        await asyncio.sleep(delay)
    task.cancel()
