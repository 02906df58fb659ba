"""Helpers for the tests of stored sessions."""

from tests.support import ROOT

V1_PATH = ROOT / "fixtures/snapshots/v1.groksession"


def echo_prompt(request):
    return f"Echo {request.prompt}"


async def run_and_capture(grok, prompt, **options):
    return await grok.capture((await grok.run(prompt, **options)).session_id)


async def list_session_ids(grok):
    return [info.session_id for info in await grok.sessions()]


def list_prompts(snapshot):
    return [message.text for message in snapshot.messages if message.role == "user"]


def get_session_directory(kit, session_id):
    (path,) = kit.home.glob(f"sessions/*/{session_id}")
    return path
