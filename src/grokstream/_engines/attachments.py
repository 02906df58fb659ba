"""Attachments as content blocks: complete text, a valid image, or an error that names the cause.

Text goes inside the prompt. As a `resource` block of over 5,000 tokens, the CLI would replace it
with a stub and leave a world-readable copy in `$TMPDIR`.
"""

import codecs
import io
import os
from collections.abc import Iterable
lazy import base64
lazy import json

lazy from PIL import Image, UnidentifiedImageError

from .._types.attachment import Attachment
from .prompt import Block

MAX_ATTACHMENT_BYTES = 20 * 2**20
MAX_TOTAL_BYTES = 32 * 2**20
"""As base64 this fits the 50 MB of a request, above which the CLI removes images."""

_MIN_IMAGE_SIDE = 8
_MIN_IMAGE_PIXELS = 512
_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
# UTF-32 comes first, because its little-endian BOM starts with that of UTF-16.
_BOM_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def build_attachment_blocks(
    attachments: Iterable[str | os.PathLike[str] | Attachment], cwd: str
) -> list[Block]:
    """Read and validate `attachments`. The blocks are not escaped until `build_text_blocks`."""
    if isinstance(attachments, str | bytes | os.PathLike) or not isinstance(attachments, Iterable):
        raise TypeError("`attachments` must be a list of paths or `Attachment` objects")
    blocks: list[Block] = []
    total_size = image_count = 0
    for item in attachments:
        attachment = item if isinstance(item, Attachment) else _read_file(item, cwd)
        name, data = attachment.name, attachment.data
        try:
            size = len(data.encode(errors="surrogatepass") if isinstance(data, str) else data)
            total_size += size
            if size > MAX_ATTACHMENT_BYTES:
                raise ValueError(f"is over the limit of {MAX_ATTACHMENT_BYTES >> 20} MiB")
            if total_size > MAX_TOTAL_BYTES:
                raise ValueError(f"brings the total over the limit of {MAX_TOTAL_BYTES >> 20} MiB")
            block = build_content_block(data)
        except ValueError as error:
            raise ValueError(f"The attachment {_format_name(name)} {error}") from None
        tag = f"attachment name={json.dumps(name, ensure_ascii=False)}"
        tag = tag.encode(errors="backslashreplace").decode()  # a file name need not be UTF-8
        if block["type"] == "text":
            blocks.append({"type": "text", "text": f"<{tag}>\n{block['text']}\n</attachment>"})
        else:
            image_count += 1
            blocks += [{"type": "text", "text": f'<{tag} image="{image_count}"/>'}, block]
    return blocks


def build_content_block(data: bytes | str) -> Block:
    """Return a text or image block, which ACP and MCP share.

    The message of the `ValueError` is a predicate, for the caller to put a name in front of.
    """
    if isinstance(data, str):
        try:
            data.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"is not valid Unicode, at position {error.start}") from None
        return {"type": "text", "text": data}
    if data.startswith(b"%PDF-"):
        raise ValueError("is a PDF, which the CLI does not send. Pass its text, or page images")
    try:
        return {"type": "text", "text": _decode_text(data)}
    except ValueError:
        if not (data.startswith(_IMAGE_SIGNATURES) or data[8:12] == b"WEBP"):
            raise
    mime_type = _validate_image(data)
    return {"type": "image", "mimeType": mime_type, "data": base64.b64encode(data).decode()}


def _read_file(name: str | os.PathLike[str], cwd: str) -> Attachment:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"`attachments` takes paths and `Attachment(name, data)`, not {type(name).__name__}"
        )
    name = os.fsdecode(name)
    path = os.path.join(cwd, os.path.expanduser(name))
    if not os.path.isfile(path):  # opening a FIFO would block
        raise ValueError(f"The attachment {_format_name(path)} is missing, or is not a file")
    try:
        with open(path, "rb") as file:
            return Attachment(name, file.read(MAX_ATTACHMENT_BYTES + 1))
    except OSError as error:
        message = f"The attachment {_format_name(path)} cannot be read: {error.strerror}"
        raise ValueError(message) from error


def _format_name(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _decode_text(data: bytes) -> str:
    encoding = next((name for bom, name in _BOM_ENCODINGS.items() if data.startswith(bom)), None)
    try:
        text = data.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        cause = f"byte 0x{error.object[error.start]:02x} at offset {error.start}"
    else:
        # NUL is valid UTF-8, but marks a binary file, or UTF-16 without a BOM.
        if "\0" not in text or data.startswith(codecs.BOM_UTF8) or encoding:
            return text
        cause = f"a NUL byte at offset {data.index(0)}"
    raise ValueError(
        f"is neither Unicode text ({cause}) nor a PNG, JPEG, GIF or WebP image. "
        "If it is text in another encoding, convert it to UTF-8"
    )


def _validate_image(data: bytes) -> str:
    """Return the MIME type. The CLI drops an image that fails these checks, and runs anyway."""
    formats = ("PNG", "JPEG", "GIF", "WEBP")
    try:
        with Image.open(io.BytesIO(data), formats=formats) as image:
            image.verify()  # checks a PNG's checksums, and leaves the object unusable
        with Image.open(io.BytesIO(data), formats=formats) as image:
            width, height = image.size
            # Phones write MPO: a JPEG with a preview or a depth map appended.
            subtype = "jpeg" if image.format == "MPO" else str(image.format).lower()
            is_animated = subtype != "jpeg" and getattr(image, "is_animated", False)
            image.draft(None, (1, 1))  # decodes a JPEG at an eighth of its size
            image.load()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"has too many pixels: {error}") from None
    except UnidentifiedImageError:
        raise ValueError("is a truncated or corrupt image: its header is invalid") from None
    except Exception as error:  # the decoders raise OSError, SyntaxError, IndexError and others
        raise ValueError(f"is a truncated or corrupt image: {error}") from None
    if is_animated:
        raise ValueError("is an animation, of which the model would get only the first frame")
    if min(width, height) < _MIN_IMAGE_SIDE or width * height < _MIN_IMAGE_PIXELS:
        raise ValueError(
            f"is {width}x{height} pixels. The CLI drops an image with a side under "
            f"{_MIN_IMAGE_SIDE} pixels, or with under {_MIN_IMAGE_PIXELS} pixels in all"
        )
    return f"image/{subtype}"
