"""The PreToolUse hook of a headless run: a program that applies the policy to one tool call."""

import os
import sys
lazy from typing import Any

from .policy import PermissionPolicy


def main(policy_fields: dict[str, Any]) -> None:
    """Read the call from stdin. For a denial, print the reason and exit with code 2."""
    event = parse_strings(sys.stdin.buffer.read().decode())
    policy = PermissionPolicy(**policy_fields)
    tool_name, arguments = event["toolName"], event.get("toolInput", {})
    is_truncated = isinstance(arguments, str)  # over 128 KiB, the input is the start of its JSON
    if is_truncated:
        # A later argument could be another path, except in a tool that has only `file_path`.
        has_one_path = tool_name in ("write", "search_replace", "hashline_edit")
        arguments = {"file_path": parse_strings(arguments).get("file_path")} if has_one_path else {}
    if is_truncated and policy.uses_paths(tool_name) and not arguments.get("file_path"):
        denial: str | None = "The input is too large to check. To write, put `file_path` first."
    else:
        denial = policy.find_denial(tool_name, arguments, event["cwd"])
    os.write(2, (denial or "").encode(errors="replace"))
    os._exit(2 if denial else 0)  # the interpreter's finalization would only delay the tool


def parse_strings(text: str) -> dict[str, Any]:
    """Return the strings and objects in a JSON object, or in the start of one.

    Numbers, booleans and nulls are omitted, and an array becomes a dict with no meaning.
    Importing `json` would nearly double the time that each tool call waits.
    """
    root: dict[str, Any] = {}
    stack, key = [root], ""
    # With the escaped quotes replaced, the parts alternate between syntax and strings.
    parts = text.replace("\\\\", "\\u005c").replace('\\"', "\\u0022").split('"')
    for before, string, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
        if "\\" in string:
            string = string.encode("ascii", "backslashreplace").decode("unicode_escape")
        if before.rstrip().endswith(":"):
            stack[-1][key] = string
        else:
            key = string
        for character in after.removesuffix(" [truncated]"):
            if character in "{[":
                stack[-1][key] = {}
                stack.append(stack[-1][key])
            elif character in "}]":
                stack.pop()
    return root
