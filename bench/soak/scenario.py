"""What each run does, how it ends, and the result that it must have. All follows from a seed."""

import random
import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from grokstream import Error, Text, TextReset
from grokstream.testing import Call, Reply, Tokens

ORPHAN_COMMAND = (
    "env -i setsid /bin/sleep 600 >/dev/null 2>&1 & "
    "(sh -c \"trap '' TERM; exec sleep 600\" >/dev/null 2>&1 &)"
)
"""Leaves one process in a new session with no environment, and one that ignores SIGTERM."""

TARGET_WEIGHTS = {"stand-in": 30, "headless": 8, "acp": 4, "warm": 38, "conversation": 9}
ENDING_WEIGHTS = {
    "normal": 30,
    "model error": 5,
    "cancel scope": 9,
    "Task.cancel": 12,
    "timeout": 4,
    "idle_timeout": 2,
    "closed stream": 7,
    "dropped stream": 7,
    "interrupt": 12,
    "killed CLI": 5,
    "on_event raises": 5,
    "hook raises": 3,
    "budget": 3,
}
SETTING_ENDINGS = {"timeout", "idle_timeout", "hook raises", "budget"}
"""These come from a setting, so they apply to every turn of a conversation."""

_FEATURE_PROBABILITIES = {
    "observer": 0.4,
    "read": 0.1,
    "retry": 0.05,
    "worktree": 0.06,
    "verify function": 0.04,
    "verify command": 0.03,
    "shell": 0.06,
    "subagent": 0.4,
    "fork": 0.03,
    "sandbox": 0.05,
    "function": 0.06,
    "approve": 0.05,
    "hooks": 0.05,
    "question": 0.03,
    "unreached budget": 0.05,
}
_ACP_ONLY = {"sandbox", "function", "approve", "hooks", "question", "unreached budget"}
_ACP_ONLY |= {"hook raises", "budget"}
_SELF_ENDINGS = {"normal", "on_event raises", "hook raises", "budget"}
_RUN_ID = re.compile(r"soak-(\d+)")
_ERROR_KINDS = {"timeout": "timeout", "idle_timeout": "timeout", "budget": "budget"}


class SoakError(Exception):
    """What the callbacks raise on purpose."""


@dataclass
class Run:
    """
    Attributes:
        replies: The model's script. If `is_endless`, the last reply never completes.
        trigger: The ending starts after this many model requests, and then this many seconds.
        served: The replies that the model has begun to send.
        events: All events, or `None` if they were not read to the end.
    """

    index: int
    ending: str
    is_streamed: bool
    trigger: tuple[int, float] = (0, 0)
    replies: list[Reply] = field(default_factory=list)
    is_endless: bool = False
    expected_text: str = ""
    served: list[Reply] = field(default_factory=list)
    events: list | None = None

    @property
    def prompt(self):
        return f"soak-{self.index}"

    @property
    def answer(self):
        return f"Answer {self.index}."


@dataclass
class Scenario:
    """One run, or the turns of one conversation. `verify` reads the file `check_path`."""

    target: str
    features: set[str]
    runs: list[Run]
    timeout: float
    check_path: str

    @property
    def has_verify(self):
        return bool(self.features & {"verify function", "verify command"})


def create_scenario(generator: random.Random, indices, backend):
    """Take one index for each run from the list `indices`."""
    target = _choose(generator, TARGET_WEIGHTS)
    excluded = set() if backend == "asyncio" else {"Task.cancel"}
    excluded |= set() if target == "conversation" else {"interrupt"}
    excluded |= _ACP_ONLY if target in ("stand-in", "headless") else set()
    features = {name for name, p in _FEATURE_PROBABILITIES.items() if generator.random() < p}
    features &= {"observer"} if target == "stand-in" else features - excluded
    features -= {"shell"} if "sandbox" in features else set()
    features -= set() if "shell" in features else {"subagent"}
    weights = {name: weight for name, weight in ENDING_WEIGHTS.items() if name not in excluded}
    if target in ("warm", "conversation"):
        weights["killed CLI"] /= 10  # It ends the other runs of that CLI too.
    timeout = 0.01 + generator.random() ** 2
    scenario = Scenario(target, features, [], timeout, check_path=f"check-{indices[-1]}.out")
    ending = _choose(generator, weights)
    weights = {name: weight for name, weight in weights.items() if name not in SETTING_ENDINGS}
    for _ in range(min(generator.randint(2, 6) if target == "conversation" else 1, len(indices))):
        run = Run(indices.pop(), ending, is_streamed=generator.random() < 0.5)
        _write_script(generator, scenario, run)
        scenario.runs.append(run)
        ending = ending if ending in SETTING_ENDINGS else _choose(generator, weights)
    return scenario


def _choose(generator, weights):
    return generator.choices(list(weights), list(weights.values()))[0]


def _write_script(generator, scenario, run):
    def add_reply(text, *calls, is_in_result=True, **options):
        fields = ("input", "cached", "output", "cost_ticks")
        usage = Tokens(**{name: generator.randint(1, 999) for name in fields})
        run.replies.append(Reply(re.findall(r"\S+ ?", text), calls, usage=usage, **options))
        run.expected_text += text if is_in_result else ""

    features = scenario.features
    if "retry" in features:
        add_reply("A lost response ", is_in_result=False, drop=True)
    calls = {
        "read": Call.read("tracked.txt"),
        "shell": Call.shell(ORPHAN_COMMAND),
        "sandbox": Call.shell(ORPHAN_COMMAND),
        "function": Call.function("double_number", number=run.index),
        "approve": Call.read(__file__),
        "hooks": Call.read("missing.txt"),
        "question": Call.question("Continue?", ["Yes", "No"]),
        "worktree": Call.write(f"{run.prompt}.txt", run.answer),
        "budget": Call.read(".gitignore"),
    }
    for name, call in calls.items():
        if name in features or name == run.ending:
            add_reply(f"Step {name} of {run.index}. ", call)
    if "subagent" in features:
        add_reply("Delegating. ", Call.subagent(run.prompt))
        add_reply("The subagent's answer. ", is_in_result=False)
    if scenario.has_verify:
        add_reply("", Call.write(scenario.check_path, "wrong"))
        add_reply("A first attempt. ")
        add_reply("", Call.write(scenario.check_path, "right"))
    add_reply(run.answer, delay=generator.choice((0, 0, 0.005)))

    if run.ending == "model error":
        run.replies[-1] = Reply("The model failed.", status=400)
    elif run.ending not in _SELF_ENDINGS and generator.random() < 0.6:
        run.is_endless = True  # Otherwise the ending races with the normal end.
        run.replies[-1] = replace(run.replies[-1], delay=600)
    run.trigger = generator.randint(0, len(run.replies)), generator.random() ** 4 * 0.3


class Model:
    """The script function of `Scripted`, for the runs in `runs`."""

    def __init__(self):
        self.runs: dict[int, Run] = {}

    def __call__(self, request):
        # A subagent that outlives a cancel starts a turn of its own, which the next turn awaits.
        if request.headers.get("x-grok-req-id", "").startswith("subagent-completed-"):
            return "Noted."
        indices = _RUN_ID.findall("\n".join(request.texts("user")))
        run = self.runs[int(indices[-1])]
        is_extra = len(run.served) >= len(run.replies)
        run.served.append(
            Reply("An unscripted reply.") if is_extra else run.replies[len(run.served)]
        )
        return run.served[-1]


def find_result_faults(scenario, run, result, was_cli_killed):
    """Yield a description of each way in which `result` is wrong."""
    usages = [reply.usage for reply in run.served if reply.status == 200]
    total_tokens = sum(usage.input + usage.cached + usage.output for usage in usages)
    expected_usage = total_tokens, sum(usage.cost_ticks or 0 for usage in usages)
    if (usage := result.usage) and (usage.total_tokens, usage.cost_ticks) != expected_usage:
        yield f"usage is {usage.total_tokens, usage.cost_ticks}, expected {expected_usage}"
    if result.partial_usage and result.partial_usage.total_tokens > total_tokens:
        yield f"partial_usage is {result.partial_usage.total_tokens}, above {total_tokens}"
    if run.events is not None:
        yield from _find_event_faults(run.events, result)
    if result.ok:
        yield from _find_success_faults(scenario, run, result)
    elif run.ending != "killed CLI" and not was_cli_killed:
        is_failure_expected = run.ending in ("model error", "hook raises")
        expected_kind = run.ending != "normal" and _ERROR_KINDS.get(run.ending, "cancelled")
        if not is_failure_expected and result.error.kind != expected_kind:
            yield f"unexpected {result.error}"


def _find_event_faults(events, result):
    text = ""
    for event in events:
        if isinstance(event, Text | TextReset):
            text = event.text if isinstance(event, TextReset) else text + event.text
    if text != result.text:
        yield f"the events fold to {text!r}, but text is {result.text!r}"
    errors = [event for event in events if isinstance(event, Error)]
    if errors != ([] if result.ok else [result.error]) or errors not in ([], events[-1:]):
        yield f"the Error events are {errors}, and error is {result.error}"


def _find_success_faults(scenario, run, result):
    if run.is_endless or run.ending in ("model error", "hook raises", "budget"):
        yield "ok, but the run cannot succeed"
    if (result.text, result.answer) != (run.expected_text, run.answer):
        yield f"ok with {result.text!r} and {result.answer!r}, expected {run.expected_text!r}"
    if result.usage is None and "retry" not in scenario.features:
        yield "ok without usage"
    if scenario.has_verify and not (result.verification and result.verification.passed):
        yield f"ok with {result.verification}"
    if "worktree" in scenario.features and run.answer.encode() not in result.changes.patch:
        yield f"ok with {result.changes}"
