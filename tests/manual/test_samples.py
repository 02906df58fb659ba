"""Every Python sample of the manual runs, each page's in order and in one namespace."""

import ast
import inspect
import os
import re
import subprocess
import sys
from typing import get_args

import pytest

from grokstream import ErrorKind, RunResult
from grokstream._engines.capabilities import REQUIREMENTS
from grokstream.testing import Call, Reply, Tokens
from tests.support import ROOT
from tests.workspace.executor_support import require_bubblewrap

FILES = {
    "README.md": "# A project\n",
    "pytest.ini": "[pytest]\naddopts = --disable-plugin-autoload\n",
    "value.py": "VALUE = 1\n",
    "tests/test_value.py": "def test_value():\n    assert 'VALUE = 2' in open('value.py').read()\n",
    "team-skills/notes/SKILL.md": "---\nname: notes\ndescription: Release notes\n---\nBe brief.",
    "docs_server.py": "from mcp.server import MCPServer\nMCPServer('docs').run()\n",
}
USAGE = Tokens(cost_ticks=10**7)


def list_samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def respond(request):
    if request.prompt == "Fix the failing test" and not request.after_tools:
        return Reply(calls=[Call.write("value.py", "VALUE = 2\n")], usage=USAGE)
    return Reply('{"score": 7, "reason": "Thorough"}', usage=USAGE)


@pytest.fixture
def project(default_kit):
    """A git repository with one failing test, and a model that can fix it."""
    require_bubblewrap()
    for name, content in FILES.items():
        (path := default_kit.workspace / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    subprocess.run(["git", "init", "-q"], check=True)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    default_kit.add(respond)
    return default_kit


PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if list_samples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
async def test_manual_samples_run(project, page):
    names = {"__name__": __name__}
    for sample in list_samples(page):
        source = sample.replace("http://127.0.0.1:8080/v1", project.env["GROK_XAI_API_BASE_URL"])
        code = compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(coroutine := eval(code, names)):
            await coroutine
        result = names.get("result")
        if isinstance(result, RunResult) and "result =" in sample and "check=False" not in sample:
            assert result.ok, sample
    assert project.requests or page.stem in ("testing", "temporal")  # Those have their own model.


def test_readme_samples_run(project):
    streaming, fixing = (
        subprocess.check_output([sys.executable, "-c", sample], text=True)
        for sample in list_samples(ROOT / "README.md")
    )
    assert streaming.startswith('{"score": 7, "reason": "Thorough"}\n Usage(input_tokens=100')
    assert "-VALUE = 1\n+VALUE = 2\n" in fixing
    assert (project.workspace / "value.py").read_text() == "VALUE = 2\n"


def test_every_error_kind_is_documented():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert listed == list(get_args(ErrorKind))


def test_the_protocol_table_equals_the_capability_table():
    text = (ROOT / "docs/settings.md").read_text()
    rows = re.findall(r"^\| (.*) \| (headless|acp) \|$", text, re.MULTILINE)
    assert rows == [(name, engine) for engine, names in REQUIREMENTS.items() for name in names]
