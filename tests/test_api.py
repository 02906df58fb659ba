import subprocess
import sys

import grokstream
import grokstream.testing


def run_python(code):
    """Return the lines that `code` prints in a new interpreter."""
    return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()


def test_exported_names():
    assert set(grokstream.__all__) == {
        *("Grok", "Agent", "Conversation", "Stream", "Job", "Observer", "parse_line", "reduce"),
        *("Event", "Text", "SessionId", "Usage", "ModelUsage", "Error", "ErrorKind", "RunResult"),
        *("Thought", "ToolCall", "ToolResult", "Plan", "PlanStep"),
        *("TextReset", "ToolProgress", "FileEdit", "SubagentStart", "SubagentEnd", "Retry"),
        *("Compaction", "Verification", "Question", "Changes", "ChangedFile", "SyncStream"),
        *("Attachment", "Budget", "Bubblewrap", "Endpoint", "Hooks", "ContextUsage", "GrokInfo"),
        *("Snapshot", "Message", "SessionInfo"),
        *("GrokError", "GrokNotFound", "RunError", "SessionError", "BatchError", "ApplyError"),
    }
    assert {name for name in dir(grokstream) if name[0] != "_"} >= set(grokstream.__all__)


def test_exported_testing_names():
    expected_names = {"Call", "Replay", "Reply", "Request", "Scripted", "Tokens"}
    assert set(grokstream.testing.__all__) == expected_names
    assert set(dir(grokstream.testing)) >= expected_names


def test_import_loads_only_required_modules():
    modules = run_python(
        "import sys\n"
        "initial_modules = set(sys.modules)\n"
        "import grokstream\n"
        "grokstream.Grok()\n"
        "print(*set(sys.modules) - initial_modules, sep='\\n')"
    )
    packages = {name.partition(".")[0] for name in modules if not name.startswith("_")}
    packages -= sys.stdlib_module_names
    # This also excludes sniffio, which Temporal's workflow sandbox cannot import.
    assert packages - {"typing_extensions"} == {"grokstream", "anyio", "msgspec"}
    deferred_modules = {
        *("asyncio", "socket", "ssl", "subprocess", "zipfile", "anyio._core"),
        *("grokstream._cli", "grokstream.integrations", "grokstream.testing"),
        *("grokstream._engines.acp", "grokstream._engines.headless"),
        *("grokstream._git", "grokstream._workspace", "grokstream._process.supervisor"),
    }
    assert deferred_modules.intersection(modules) == set()


def test_windows_can_parse_but_refuses_a_run():
    is_ok, message = run_python(
        "import anyio.lowlevel, sys\n"
        "anyio.run(anyio.sleep, 0)\n"
        "sys.modules.update(fcntl=None, pwd=None, termios=None)\n"
        "import grokstream\n"
        "sys.platform = 'win32'\n"
        """print(grokstream.reduce(['{"type":"end"}']).ok)\n"""
        "try: anyio.run(grokstream.Grok().run, 'Hi')\n"
        "except grokstream.GrokError as error: print(error)"
    )
    assert is_ok == "True"
    assert message.startswith("grokstream does not run the CLI on Windows")
