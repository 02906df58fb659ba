import json
import urllib.request

import pytest

from grokstream import Thought
from grokstream.testing import Call, Reply, Scripted, Tokens

each_backend = pytest.mark.parametrize("backend", ["chat_completions", "responses"])


@each_backend
async def test_replies_and_requests_are_the_same_on_each_backend(create_kit, backend):
    usage = Tokens(input=7, cached=5, output=3, cost_ticks=11)
    kit = create_kit(
        Reply(["Wri", "ting. "], [Call.write("a.txt", "old")], thought="Hm", usage=usage),
        Reply(calls=[Call.edit("a.txt", "old", "new")], usage=usage),
        Reply("Done", usage=usage),
        backend=backend,
    )
    events = []
    result = await kit.grok(permissions="edit").run("Go", activity=True, on_event=events.append)
    assert result.text == "Writing. Done"
    assert Thought("Hm") in events
    assert result.usage.input_tokens == 21
    assert result.usage.cache_read_input_tokens == 15
    assert result.usage.cost_ticks == 33
    assert (kit.workspace / "a.txt").read_text() == "new"
    assert [request.after_tools for request in kit.requests] == [False, True, True]
    request = kit.requests[-1]
    assert request.prompt == "Go"
    assert len(request.texts("system")) == 1
    assert request.texts("assistant")[0] == "Writing. "
    assert len(request.texts("tool")) == 2
    assert "read_file" in request.tools
    assert request.headers["x-grok-session-id"] == result.session_id


async def test_hosted_searches_are_part_of_one_response(create_kit):
    reply = Reply(["Before", Call.x_search("egrets"), "After"])
    kit = create_kit(Call.web_search("herons"), reply, backend="responses")
    events = []
    result = await kit.grok(permissions="full").run("Go", activity=True, on_event=events.append)
    assert result.text == "BeforeAfter"
    assert [type(event).__name__ for event in events].count("ToolCall") == 2
    (request,) = kit.requests
    assert {"web_search", "x_search"} <= set(request.tools)


async def test_a_hosted_search_needs_the_responses_backend(cli):
    with pytest.raises(ValueError, match='backend="responses"'):
        with Scripted(Call.web_search("herons"), "Done", executable=cli) as kit:
            await kit.grok().run("Go")


async def test_a_plan_is_one_step(kit):
    question = Call.question("Which?", ["a", "b"], multiple=True)
    kit.add(Call("enter_plan_mode"), Call.plan("1. Count herons"), question, "Done")
    await kit.grok(permissions="full").run("Go")
    *_, plan_result, question_result = kit.requests[-1].texts("tool")
    assert plan_result.endswith("## Plan:\n1. Count herons")
    assert "No user is available" in question_result


@each_backend
async def test_plans_and_questions_reach_their_callbacks(create_kit, backend):
    plans, questions = [], []

    def approve_plan(plan):
        plans.append(plan)
        return plan == "Second" or "Revise it"

    def answer_question(question):
        questions.append(question)
        return ["a", "b"]

    question = Call.question("Which?", {"a": "The first", "b": "The second"}, multiple=True)
    kit = create_kit(Call.plan("First"), Call.plan("Second"), question, "Done", backend=backend)
    await kit.grok(approve_plan=approve_plan, on_question=answer_question).run("Go")
    assert plans == ["First", "Second"]
    (received,) = questions
    assert received.text == "Which?"
    assert received.multiple


async def test_a_plan_needs_plan_mode(cli):
    with pytest.raises(AssertionError, match="needs plan mode"):
        with Scripted(Call.plan("1. Count herons"), executable=cli) as kit:
            await kit.grok().run("Go")


@pytest.mark.parametrize(
    ("backend", "token_count"), [("chat_completions", 250_000), ("responses", 495_000)]
)
async def test_compaction_consumes_no_reply(create_kit, backend, token_count):
    reply = Reply(calls=[Call.read("a.txt")], usage=Tokens(input=token_count))
    kit = create_kit(reply, "Done", backend=backend)
    assert (await kit.grok().run("Go")).answer == "Done"
    assert "A scripted summary" in "".join(kit.requests[-1].texts("user"))


@each_backend
async def test_the_cli_retries_a_dropped_stream_and_a_reasoning_only_reply(create_kit, backend):
    kit = create_kit(
        Reply("Hel", drop=True),
        Call.read("a.txt"),
        Reply(thought="Hm"),
        "Hello",
        backend=backend,
    )
    assert (await kit.grok().run("Go")).answer == "Hello"
    assert [request.after_tools for request in kit.requests] == [False, False, True, True]


@each_backend
async def test_a_loop_outlasts_the_clis_limit_on_identical_calls(create_kit, backend):
    kit = create_kit(Reply("First", [Call.read("a.txt")]), backend=backend)
    kit.add_loop()
    result = await kit.grok(max_turns=20).run("Go", check=False)
    assert result.error.kind == "max_turns"
    assert result.text == "First"
    assert len(kit.requests) == 20
    kit.assert_finished()


@each_backend
async def test_every_delta_of_a_long_reply_arrives(create_kit, backend):
    deltas = [f'{index}%s"é\n' for index in range(1000)]
    kit = create_kit(Reply(deltas), backend=backend)
    assert (await kit.grok().run("Go")).text == "".join(deltas)


def test_remote_settings_are_served(create_kit):
    kit = create_kit(remote_settings={"file_toolset": "hashline"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{kit.url}/settings") as response:
        assert json.load(response) == {"file_toolset": "hashline"}


async def test_an_exhausted_script_raises_on_exit(cli):
    with pytest.raises(AssertionError, match="no reply for request 1"):
        with Scripted(executable=cli) as kit:
            await kit.grok().run("Go")


async def test_an_invalid_step_raises_on_exit(cli):
    with pytest.raises(TypeError, match="must be a Reply, a Call or a str, not None"):
        with Scripted(lambda _: None, executable=cli) as kit:
            await kit.grok().run("Go")


def test_an_unknown_backend_is_rejected():
    with pytest.raises(ValueError, match="`backend`"):
        Scripted(backend="messages")
