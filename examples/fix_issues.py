"""Fix many issues under one budget, each in its own worktree. Run it in the repository:

    python fix_issues.py --verify "pytest -q" --max-cost 5 ~/issues/*.md

A verified fix for 12.md is saved as 12.md.patch, and an unverified one as 12.md.failed.patch.
"""

import argparse
import sys
from pathlib import Path

import anyio
from tqdm import tqdm

from grokstream import Budget, Grok, Job


async def main(issue_paths, verify, max_cost):
    budget = Budget(cost_usd=max_cost)
    grok = Grok(permissions="execute", worktree=True, verify=verify, budget=budget, timeout=1800)
    jobs = [Job("Fix the attached issue.", attachments=[path]) for path in issue_paths]

    def save_patch(index, result):
        status = "no changes" if result.ok else f"failed ({result.error.kind})"
        if result.changes and result.changes.patch:
            path = Path(f"{issue_paths[index]}{'' if result.ok else '.failed'}.patch")
            path.write_bytes(result.changes.patch)
            status = f"{'fixed' if result.ok else status}, see {path}"
        progress.write(f"{issue_paths[index]}: {status}")
        if result.error:
            progress.write(result.error.message, file=sys.stderr)
        progress.update()

    with tqdm(total=len(jobs), unit="issue") as progress:
        async with grok.connect() as agent:
            results = await agent.run_many(jobs, limit=4, on_result=save_patch)
    cost = budget.spent.cost_usd
    print("Cost unknown" if cost is None else f"Known cost: ${cost:.2f} of ${max_cost:.2f}")
    return 0 if all(result.ok for result in results) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fix issues, and save a patch for each.")
    parser.add_argument("issues", nargs="+", help="text files, one for each issue")
    parser.add_argument("--verify", required=True, help="the command that a fix must pass")
    parser.add_argument("--max-cost", required=True, type=float, help="dollars for all issues")
    arguments = parser.parse_args()
    sys.exit(anyio.run(main, arguments.issues, arguments.verify, arguments.max_cost))
