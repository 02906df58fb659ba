"""Print the OpenTelemetry spans of a run."""

import anyio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from grokstream import Grok
from grokstream.integrations.opentelemetry import instrument


async def main():
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
    grok = instrument(Grok(), tracer_provider=provider)
    await grok.run("How is this repository tested?")


if __name__ == "__main__":
    anyio.run(main)
