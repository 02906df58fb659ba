"""Test your own agents with no account and no cost.

`Scripted` runs the real CLI against a scripted model. `Replay` needs no CLI at all.
"""

from ._replay import Replay
from ._request import Request
from ._script import Call, Reply, Tokens
from ._scripted import Scripted

__all__ = ["Call", "Replay", "Reply", "Request", "Scripted", "Tokens"]
