"""The agent profile and the instructions, which both engines send."""

import json
from typing import Any

from .._types.settings import Settings

PROFILE_NAME = "grokstream"

type Instructions = tuple[str | None, str | None]


def get_instructions(settings: Settings) -> Instructions:
    """`rules` and `system_prompt` as the CLI needs them: given both, it would drop the rules."""
    if settings.system_prompt and settings.rules:
        return None, f"{settings.system_prompt}\n\n{format_rules(settings.rules)}"
    return settings.rules, settings.system_prompt


def format_rules(rules: str) -> str:
    """Rules as the CLI puts them at the end of a system prompt."""
    return f"<human_rules>\n{rules}\n</human_rules>"


def build_prompt_fields(settings: Settings) -> dict[str, Any]:
    """The profile fields that have the effect of `rules` and `system_prompt`."""
    rules, system_prompt = get_instructions(settings)
    if not (body := system_prompt or (rules and format_rules(rules))):
        return {}
    return {
        # The body is a template. As one string literal in it, the user's text stays text.
        "promptBody": "${{ " + json.dumps(body, ensure_ascii=False) + " }}",
        "promptMode": "full" if system_prompt else "extend",
    }


def build_profile(fields: dict[str, Any]) -> dict[str, Any] | None:
    """An agent profile with `fields`, or `None` without any, which leaves the CLI's own agent."""
    return {"name": PROFILE_NAME, "description": "Run by grokstream", **fields} if fields else None


def encode_profile(fields: dict[str, Any]) -> bytes:
    """A profile as `--agent` reads it: YAML, of which JSON is a part, and then the body."""
    head = {name: value for name, value in fields.items() if name != "promptBody"}
    yaml = json.dumps(head, ensure_ascii=False)
    return f"---\n{yaml}\n---\n{fields.get('promptBody', '')}".encode()
