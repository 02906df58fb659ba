"""Stream a run as server-sent events: uvicorn sse_server:app

The client appends each `text` event, and replaces all text so far with that of a `reset` event.
When it disconnects the response is cancelled, which stops the CLI.
"""

import msgspec
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from grokstream import Grok, Text, TextReset

app = FastAPI()
grok = Grok(timeout=600)


class Question(BaseModel):
    prompt: str = Field(pattern=r"\S")


def encode_event(name, data):
    return b"event: %s\ndata: %s\n\n" % (name, msgspec.json.encode(data))


async def generate_events(prompt):
    async with grok.stream(prompt, check=False) as events:
        async for event in events:
            match event:
                case Text(text):
                    yield encode_event(b"text", text)
                case TextReset(text):
                    yield encode_event(b"reset", text)
    if events.result.ok:
        yield encode_event(b"answer", events.result.answer)
    else:
        yield encode_event(b"failure", events.result.error)


@app.post("/ask")
async def answer_question(question: Question):
    return StreamingResponse(generate_events(question.prompt), media_type="text/event-stream")
