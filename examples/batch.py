"""Run one prompt in many repositories, and sum the cost: python batch.py ~/src/*"""

import sys

import anyio
from tqdm import tqdm

from grokstream import Grok, Job, Usage


async def main(repositories):
    jobs = (Job("What is this project, in one line?", cwd=path) for path in repositories)
    with tqdm(total=len(repositories)) as progress:
        async with Grok(timeout=300).connect() as agent:
            results = await agent.run_many(jobs, limit=8, on_result=lambda *_: progress.update())
    for path, result in zip(repositories, results, strict=True):
        print(f"{path}: {result.answer if result.ok else result.error}")
    total = Usage.total(results)
    print("Cost unknown" if total is None or total.cost_usd is None else f"${total.cost_usd:.2f}")


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:])
