"""Review a diff and get typed findings: git diff main | python review_diff.py"""

import sys
from dataclasses import dataclass
from typing import Literal

import anyio

from grokstream import Grok, RunError


@dataclass
class Finding:
    file: str
    line: int
    severity: Literal["bug", "risk", "style"]
    message: str


@dataclass
class Review:
    findings: list[Finding]


async def main(diff: str) -> int:
    grok = Grok(rules="Report only defects that the diff introduces.", timeout=600)
    try:
        result = await grok.run(f"Review this diff.\n\n{diff}", schema=Review)
    except RunError as error:
        print(f"No review: {error}", file=sys.stderr)
        return 2
    for finding in result.value.findings:
        print(f"{finding.file}:{finding.line}: {finding.severity}: {finding.message}")
    return int(any(finding.severity == "bug" for finding in result.value.findings))


if __name__ == "__main__":
    sys.exit(anyio.run(main, sys.stdin.buffer.read().decode(errors="replace")))
