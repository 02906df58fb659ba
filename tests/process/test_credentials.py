"""Credentials do not appear in errors."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grokstream import Grok
from grokstream._process.context import ExecutionContext
from grokstream.testing import Reply

CONFIG = """
[model.custom]
base_url = "http://127.0.0.1:1/v1"
env_key = ["UNSET_KEY", "CUSTOM_KEY"]
extra_headers = { x-api-key = "dummy-header-secret" }
[model.inline]
api_key = "dummy-inline-secret"
[model_providers.gateway]
base_url = "http://127.0.0.1:1/v1"
env_http_headers = { x-tenant = "TENANT_TOKEN" }
[mcp_servers.configured]
command = "true"
enabled = false
env = { TOKEN = "dummy-mcp-secret" }
"""


async def test_credentials_of_the_configuration_are_redacted(create_kit, run):
    secrets = [f"dummy-{name}-secret" for name in ("custom", "header", "inline", "tenant", "mcp")]
    message = f"Rejected: scripted-dummy-key {' '.join(secrets)}"
    kit = create_kit(Reply(message, status=400), config=CONFIG)
    grok = kit.grok(env={"CUSTOM_KEY": secrets[0], "TENANT_TOKEN": secrets[3]})
    result = await run(grok, check=False)
    assert "Rejected: [XAI_API_KEY] [CUSTOM_KEY] [extra_headers] [api_key]" in result.error.message
    assert "dummy" not in result.error.message + result.output + result.stderr


def create_context(directory, **servers):
    env = {"GROK_HOME": str(directory)}
    return ExecutionContext(Grok(env=env, inherit_env=False, mcp_servers=servers))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Bearer dummy-token", "[mcp_servers headers]"),
        ("token dummy-token.", "token [mcp_servers headers]."),
        ("dummy-token-extended", "[mcp_servers env]"),
        ("/usr/bin/env: 1 error", "/usr/bin/env: 1 error"),
    ],
)
def test_mcp_server_values_are_redacted(tmp_path, text, expected):
    env = {"TOKEN": "dummy-token-extended", "DEBUG": "1", "PATH": "/usr/bin"}
    context = create_context(
        tmp_path,
        local={"command": "server", "env": env},
        remote={"url": "http://127.0.0.1:1", "headers": {"Authorization": "Bearer dummy-token"}},
    )
    assert context.redact(text) == expected


@given(secrets=st.lists(st.text('AB"\\.*é', min_size=8, max_size=12), min_size=1, max_size=4))
def test_no_secret_remains_in_plain_text_or_json(tmp_path_factory, secrets):
    env = {f"KEY_{index}": secret for index, secret in enumerate(secrets)}
    context = create_context(tmp_path_factory.getbasetemp(), local={"command": "x", "env": env})
    label = "[mcp_servers env]"
    assert context.redact(" ".join(secrets)) == " ".join([label] * len(secrets))
    for secret in secrets:
        assert context.redact(json.dumps(secret, ensure_ascii=False)[1:-1]) == label
