"""LangChain's standard suites. Their media tests download files, so those are not enabled."""

import json
import re

import pytest
from langchain_tests import integration_tests, unit_tests

from grokstream import Grok
from grokstream.integrations.langchain import ChatGrokBuild
from grokstream.testing import Call, Reply, Scripted
from tests.support import get_cli_path

pytestmark = pytest.mark.filterwarnings("ignore:ChatGrokBuild ignores")

TOOL_ARGUMENTS = {
    "magic_function": lambda _: {"input": 3},
    "magic_function_no_args": lambda _: {},
    "greeting_generator": lambda _: {"answer_style": "Pirate"},
    "get_weather": lambda _: {"location": "San Francisco"},
    "color_picker": lambda _: {"fav_color": "purple"},
    "my_adder_tool": lambda _: {"a": 3, "b": 4},
    "unicode_customer": lambda prompt: {"customer_name": prompt.split("'")[1], "description": "A"},
}


def respond(request):
    if "response_format" in request.body:
        return json.dumps({"setup": "Why?", "punchline": "Because."})
    names = re.findall(r'"name":"grokstream__(\w+)"', request.texts("system")[0])
    if names and not request.after_tools:
        return Call.function(names[0], **TOOL_ARGUMENTS[names[0]](request.prompt))
    return Reply(["Hello ", "there"])


@pytest.fixture
def benchmark():
    return lambda function: function()


@pytest.fixture
def snapshot():
    """Only the skipped test of serialization uses it."""


@pytest.fixture
def vcr():
    """Only the skipped test of recorded HTTP requests uses it."""


class TestUnit(unit_tests.ChatModelUnitTests):
    chat_model_class = ChatGrokBuild
    chat_model_params = {"grok": Grok()}


class TestIntegration(integration_tests.ChatModelIntegrationTests):
    chat_model_class = ChatGrokBuild
    model_override_value = "scripted"  # The server reports this name for every model.
    chat_model_params = None  # The `model` fixture sets it.
    supports_anthropic_inputs = True
    supports_json_mode = True

    @pytest.fixture
    def model(self, request):
        with Scripted(respond, executable=get_cli_path()) as kit:
            self.chat_model_params = {"grok": kit.grok()}
            options = self.chat_model_params | getattr(request, "param", {})
            with ChatGrokBuild(**options) as model:
                yield model
