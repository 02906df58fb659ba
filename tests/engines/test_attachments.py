import base64
import codecs
import json
import os

import pytest
from PIL import Image

import grokstream
from tests.engines.images import create_image, decode_pixels, list_images

TEXT = "city,temperature\r\nZürich,3°\r\n\r\n東京,😀\n"
PNG = create_image()
SECOND_FRAME = {"save_all": True, "append_images": [Image.new("RGB", (48, 32))]}


def format_attachment(name, text):
    return f"<attachment name={json.dumps(name, ensure_ascii=False)}>\n{text}\n</attachment>"


@pytest.mark.parametrize("size", [20 * 2**10, 5 * 10**6])
async def test_large_text_arrives_complete_and_is_not_copied(kit, run, tmp_path, size):
    config = kit.home / "config.toml"
    config.write_text(config.read_text().replace("256000", "4000000"))
    text = "".join(f"value = {index:011}\n" for index in range(size // 20))
    (kit.workspace / "large.py").write_text(text)
    kit.add("Done")
    await run(kit.grok(tools=[], env={"TMPDIR": str(tmp_path)}), attachments=["large.py"])
    is_complete = text in kit.requests[0].prompt  # keeps 5 MB out of the assertion's diff
    assert is_complete
    assert list(tmp_path.rglob("*large.py")) == []


async def test_unicode_text_arrives_unchanged(kit, run):
    files = {"utf-8": TEXT.encode()}
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        files[f"{encoding} with BOM"] = f"\ufeff{TEXT}".encode(encoding)
    for name, data in files.items():
        (kit.workspace / name).write_bytes(data)
    kit.add("Done")
    await run(kit.grok(), attachments=list(files))
    expected = "\n\n".join(["Go", *(format_attachment(name, TEXT) for name in files)])
    assert kit.requests[0].prompt == expected


async def test_many_attachments_in_memory_arrive_in_order(kit, run):
    texts = {"empty": "", 'a #1 "b"\n.txt': "c", "": "no name", "gif.txt": "GIF89a is a format"}
    texts |= {f"{index}.txt": f"number {index}" for index in range(300)}
    attachments = [grokstream.Attachment(name, text.encode()) for name, text in texts.items()]
    kit.add("Done")
    await run(kit.grok(), attachments=[*attachments, grokstream.Attachment("str", TEXT)])
    expected = [format_attachment(name, text) for name, text in (texts | {"str": TEXT}).items()]
    assert kit.requests[0].prompt == "\n\n".join(["Go", *expected])


@pytest.mark.parametrize("prompt", ["Go", "/usr/bin/python is slow"])
async def test_syntax_in_an_attachment_stays_text(kit, run, prompt):
    skill = kit.home / "skills" / "deploy" / "SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: deploy\ndescription: Ship\n---\nheron")
    (kit.workspace / "secret").write_text("heron")
    (kit.workspace / "a.png").write_bytes(PNG)
    text = (
        f"/deploy now\n@secret\n[Image #1: {kit.workspace}/a.png]\n"
        f'<img src="data:image/png;base64,{base64.b64encode(PNG).decode()}">'
    )
    (kit.workspace / "a @secret b").write_text(text)
    kit.add("Done")
    await run(kit.grok(), prompt, attachments=["a @secret b"])
    assert "heron" not in json.dumps(kit.requests[0].body)
    assert list_images(kit.requests[0]) == []
    assert text in kit.requests[0].prompt.replace("\u2060", "")


async def test_mention_of_a_file_created_after_the_call_stays_text(kit):
    kit.add("Done")
    stream = kit.grok().stream("Go", attachments=[grokstream.Attachment("a", "see @secret")])
    (kit.workspace / "secret").write_text("heron")
    async with stream:
        async for _ in stream:
            pass
    assert "heron" not in json.dumps(kit.requests[0].body)


async def test_images_arrive_with_their_names(kit, run):
    formats = {"PNG": {}, "JPEG": {}, "GIF": {}, "WEBP": {"lossless": True}, "MPO": SECOND_FRAME}
    size = (128, 128)  # the CLI upscales a smaller GIF when it converts it to PNG
    images = {name: create_image(name, size, seed=name, **formats[name]) for name in formats}
    for name, data in images.items():
        (kit.workspace / name).write_bytes(data)
    kit.add("Done")
    await run(kit.grok(), attachments=[kit.workspace / "PNG", *list(images)[1:]])
    received = [decode_pixels(data) for data in list_images(kit.requests[0])]
    assert received == [decode_pixels(data) for data in images.values()]
    assert '<attachment name="GIF" image="3"/>' in kit.requests[0].prompt


INVALID_FILES = {
    "windows-1252.csv": ("Zürich".encode("cp1252"), "byte 0xfc at offset 1"),
    "utf-16-without-bom.txt": ("text".encode("utf-16-le"), "NUL byte"),
    "truncated-utf-16.txt": (codecs.BOM_UTF16_LE + b"a\0b", "neither Unicode text"),
    "archive.zip": (b"PK\x03\x04\x14\0\0\0", "neither Unicode text"),
    "ascii.pdf": (b"%PDF-1.4\n1 0 obj\n", "is a PDF"),
    "small.png": (create_image(size=(4, 4)), "4x4 pixels"),
    "no-trailer.png": (PNG[:-12], "truncated or corrupt"),
    "checksum.png": (PNG[:200] + b"\0\0\0\0" + PNG[204:], "truncated or corrupt"),
    "header.png": (PNG[:10], "truncated or corrupt"),
    "animation.gif": (create_image("GIF", **SECOND_FRAME), "first frame"),
    **{
        f"truncated.{format}": (create_image(format)[:-200], "truncated or corrupt")
        for format in ("PNG", "JPEG", "GIF", "WEBP")
    },
}


async def test_invalid_attachment_is_refused_by_name(kit):
    for name, (data, _) in INVALID_FILES.items():
        (kit.workspace / name).write_bytes(data)
    os.mkfifo(kit.workspace / "fifo")
    (kit.workspace / "directory").mkdir()
    with open(kit.workspace / "large", "wb") as file:
        file.truncate(2**30)
    causes = {name: cause for name, (_, cause) in INVALID_FILES.items()}
    causes |= dict.fromkeys(["absent", "fifo", "directory"], "is missing, or is not a file")
    kit.add("Done")
    async with kit.grok().connect() as agent:
        for runner in (kit.grok(), agent):
            for name, cause in (causes | {"large": "20 MiB"}).items():
                with pytest.raises(ValueError, match=f"{name} .*{cause}"):
                    await runner.run("Go", attachments=[name])
        assert (await agent.run("Go")).answer == "Done"
    assert len(kit.requests) == 1


async def test_name_that_is_not_utf8_is_escaped(kit, run):
    name = os.fsdecode(b"caf\xe9.txt")
    (kit.workspace / name).write_text("text")
    with pytest.raises(ValueError, match=r"caf\\udce9.txt.absent' is missing"):
        await run(kit.grok(), attachments=[f"{name}.absent"])
    kit.add("Done")
    await run(kit.grok(), attachments=[name])
    assert kit.requests[0].prompt == 'Go\n\n<attachment name="caf\\udce9.txt">\ntext\n</attachment>'


async def test_invalid_arguments_are_refused(create_fake):
    grok, large = create_fake(""), grokstream.Attachment("large", "a" * 2**24)
    with pytest.raises(ValueError, match="last brings the total over the limit of 32 MiB"):
        await grok.run("Go", attachments=[large, large, grokstream.Attachment("last", "a")])
    with pytest.raises(ValueError, match="text is not valid Unicode, at position 1"):
        await grok.run("Go", attachments=[grokstream.Attachment("text", "a\ud800")])
    for attachments in ("a.txt", large, [b"data"]):
        with pytest.raises(TypeError, match="`attachments`"):
            await grok.run("Go", attachments=attachments)
    with pytest.raises(TypeError, match="must be bytes or a str, not int"):
        grokstream.Attachment("a", 5)
