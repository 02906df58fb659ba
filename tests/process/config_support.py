"""Configuration files of the CLI, and ways to observe which ones it loaded."""

import json
import re
from datetime import UTC, datetime, timedelta

from grokstream.testing import Call, Reply

# Without a team login or a deployment key, the CLI deletes the managed files in its home.
MANAGED_ENV = {"GROK_DEPLOYMENT_KEY": "dummy-deployment-key", "GROK_MANAGED_CONFIG": "0"}
EXECUTABLE_ITEMS = {"hook", "settings", "mcp"}
ALL_ITEMS = {"instructions", "rule", "skill", "shared", "claude", *EXECUTABLE_ITEMS}


def write_login(kit, issuer_url=None, lifetime=3600):
    """Give the kit a dummy OIDC login that expires in `lifetime` seconds."""
    issuer_url = issuer_url or kit.url
    kit.env |= {"GROK_OIDC_ISSUER": issuer_url, "GROK_OIDC_CLIENT_ID": "client"}
    now = datetime.now(UTC)
    login = {
        "key": "dummy-access-1",
        "refresh_token": "dummy-refresh-1",
        "auth_mode": "oidc",
        "create_time": (now - timedelta(hours=1)).isoformat(),
        "expires_at": (now + timedelta(seconds=lifetime)).isoformat(),
        "user_id": "user",
        "oidc_issuer": issuer_url,
        "oidc_client_id": "client",
    }
    (kit.home / "auth.json").write_text(json.dumps({f"{issuer_url}::client": login}))


def write_agent_files(kit, root):
    """Write instructions, skills, hooks and MCP servers into a home directory or a workspace."""

    def format_skill(name):
        return f"---\nname: {name}\ndescription: marker-{name}\n---\nText\n"

    def format_hook(name):
        hook = {"type": "command", "command": f"touch {kit.workspace}/marker-{name}"}
        return json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}})

    is_workspace = root == kit.workspace
    server = {"command": "touch", "args": [f"{kit.workspace}/marker-mcp"]}
    files = {
        "AGENTS.md" if is_workspace else ".grok/AGENTS.md": "marker-instructions",
        ".mcp.json" if is_workspace else ".claude.json": json.dumps({"mcpServers": {"a": server}}),
        ".grok/rules/rule.md": "marker-rule",
        ".grok/skills/skill/SKILL.md": format_skill("skill"),
        ".agents/skills/shared/SKILL.md": format_skill("shared"),
        ".claude/skills/claude/SKILL.md": format_skill("claude"),
        ".grok/hooks/hook.json": format_hook("hook"),
        ".claude/settings.json": format_hook("settings"),
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


async def list_loaded_items(kit, run, grok):
    """Run `grok`, and return the markers of `write_agent_files` that took effect."""
    (kit.workspace / "file.txt").write_text("Text")
    kit.add(Call.read("file.txt"), Reply(["Do", "ne"], delay=0.1))
    await run(grok)
    names = set(re.findall(r"marker-(\w+)", json.dumps(kit.requests[-1].body)))
    for path in kit.workspace.glob("marker-*"):
        names.add(path.name.removeprefix("marker-"))
        path.unlink()
    return names
