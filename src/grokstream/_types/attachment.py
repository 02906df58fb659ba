"""An attachment that is not in a file."""

import msgspec


class Attachment(msgspec.Struct, frozen=True):
    """Text or an image to send with a prompt, or to return from a function.

    Attributes:
        name: The file name that the model sees.
        data: Text, or the bytes of Unicode text or of a PNG, JPEG, GIF or WebP image.
    """

    name: str
    data: bytes | str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"`Attachment.name` must be a str, not {type(self.name).__name__}")
        if not isinstance(self.data, bytes | str):
            raise TypeError(
                f"`Attachment.data` must be bytes or a str, not {type(self.data).__name__}"
            )
