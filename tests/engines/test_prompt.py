import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grokstream._engines.prompt import build_text_blocks
from grokstream.testing import Call
from tests.engines.images import create_image, list_images


@pytest.mark.parametrize(
    "prompt",
    [
        "--help\n@decorator\ndef f(): return a@b.c @ d  # /usr/bin @src @@ -1 +1 @@\n"
        "url(data:image/png;base64,AAAA) [Image #1]",
        "/usr/bin/python is slow",
        "word " * 400_000,
    ],
    ids=["code", "path", "2 MB"],
)
async def test_prompt_arrives_unchanged(create_kit, run, prompt):
    kit = create_kit("Done")
    config = kit.home / "config.toml"
    config.write_text(config.read_text().replace("256000", "2000000"))
    (kit.workspace / "src").mkdir()
    await run(kit.grok(), prompt)
    assert kit.requests[0].prompt == prompt


async def test_mention_does_not_read_a_file(kit, run):
    for name in ("secret", "\u2060secret", "\u2060"):
        (kit.workspace / name).write_text("heron\n" * 30)
    forms = ["secret", "@secret", " secret", "\nsecret", "secret:1-2", "secret:L1-L2", "./secret"]
    forms += [f"{kit.workspace}/secret", "../workspace/secret", "/proc/self/cwd/secret"]
    prompt = " ".join(f"@{form} (@{form}" for form in forms) + "\u3000é-@secret mail@secret"
    kit.add("Done")
    await run(kit.grok(), prompt)
    assert "heron" not in json.dumps(kit.requests[0].body)
    assert kit.requests[0].prompt.replace("\u2060", "") == prompt


async def test_image_placeholders_and_data_uris_stay_text(kit, run):
    (kit.workspace / "a.png").write_bytes(create_image())
    prompt = (
        f"[Image #1: {kit.workspace}/a.png] data:application/pdf;base64,AAAA\n"
        f"data:image/png;base64,{base64.b64encode(create_image()).decode()}\n"
        f"data:image/PNG;name=a;base64,{base64.encodebytes(create_image()).decode()}"
    )
    kit.add("Done")
    await run(kit.grok(), prompt)
    assert list_images(kit.requests[0]) == []
    assert kit.requests[0].prompt.replace("\u2060", "") == prompt


@pytest.fixture
def deploy_skill(kit):
    skill = kit.home / "skills" / "deploy" / "SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: deploy\ndescription: Ship\n---\nheron")


@pytest.mark.parametrize("prompt", ["/context", "  /always-approve on", "/usr/bin /deploy now"])
async def test_slash_does_not_run_a_command_or_skill(kit, run, deploy_skill, prompt):
    kit.add("Done")
    assert (await run(kit.grok(), prompt)).answer == "Done"
    assert kit.requests[0].prompt == f" {prompt}"


async def test_steering_text_stays_text(kit, deploy_skill):
    (kit.workspace / "secret").write_text("heron")
    texts = ["/deploy now", " /usr/bin /deploy", "then /deploy @secret", "[Image #1: /a.png] b"]

    async def send_texts():
        for text in texts:
            await conversation.steer(text)

    kit.add(Call.function("send_texts"), "Done")
    grok = kit.grok(functions=[send_texts])
    async with grok.connect() as agent, agent.conversation() as conversation:
        await conversation.run("Go")
    received = "\n".join(kit.requests[-1].texts("user")).replace("\u2060", "")
    assert "heron" not in json.dumps(kit.requests[-1].body)
    assert [text for text in texts if text not in received] == []


TOKENS = ["@", " ", "\n", "\0", "/", "é", "/etc/passwd", "/dev/x", ":1-2", "[Image #1: a]", "data:"]


@given(st.lists(st.sampled_from([*TOKENS, "application/pdf;base64,"]), min_size=1).map("".join))
def test_escaping_only_inserts_word_joiners(prompt):
    assert build_text_blocks(prompt, "/")[-1]["text"].replace("\u2060", "") == prompt


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        (" \n", ValueError, "empty"),
        (b"Go", TypeError, "must be a str"),
        ("a\ud800", ValueError, "position 1"),
    ],
    ids=["blank", "bytes", "surrogate"],
)
async def test_invalid_prompt_is_refused(create_fake, prompt, error, message):
    with pytest.raises(error, match=message):
        await create_fake("").run(prompt)


async def test_prompt_is_in_a_private_file_and_not_in_argv(create_fake):
    grok = create_fake(
        """
        path = next(a for a in sys.argv if a.startswith("--prompt-file=")).partition("=")[2]
        print_text(json.dumps([sys.argv, os.stat(path).st_mode & 0o777, open(path).read()]))
        print_end()
    """,
        env={"XAI_API_KEY": "xai-secret"},
    )
    argv, mode, content = json.loads((await grok.run("heron")).text)
    assert mode == 0o600
    assert json.loads(content) == [{"type": "text", "text": "heron"}]
    assert "heron" not in str(argv)
    assert "xai-secret" not in str(argv)
