"""Race two prompts in a trio nursery. The first answer cancels the other run, and its CLI."""

import trio

from grokstream import Grok


async def main():
    grok = Grok()

    async def run_prompt(prompt):
        result = await grok.run(prompt)
        print(result.answer)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_prompt, "From the README alone: how are the tests run?")
        nursery.start_soon(run_prompt, "From the CI files alone: how are the tests run?")


if __name__ == "__main__":
    trio.run(main)
