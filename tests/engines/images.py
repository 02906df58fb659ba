"""Images for the tests, and the images that a request contains."""

import base64
import io
import random

from PIL import Image


def create_image(format="PNG", size=(48, 32), *, seed=0, **options):
    pixels = random.Random(seed).randbytes(size[0] * size[1] * 3)
    return encode_image(Image.frombytes("RGB", size, pixels), format, **options)


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def decode_pixels(data):
    with Image.open(io.BytesIO(data)) as image:
        return image.convert("RGB").tobytes()


def list_images(request):
    contents = [message.get("content") for message in request.body["messages"]]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]
