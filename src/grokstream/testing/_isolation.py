"""A `Grok` that no copy or change of settings can connect to the user's real login."""

import dataclasses
import os
import re
from collections.abc import Mapping

from grokstream import Grok

# Without one of these, the CLI falls back to the user's home directory or to the hosted service.
_REQUIRED_VARIABLES = ("HOME", "GROK_CLI_CHAT_PROXY_BASE_URL", "GROK_XAI_API_BASE_URL")
# These can select a login, a configuration or a server.
_NEVER_INHERITED = re.compile(r"(GROK|XAI|XDG|OTEL)_.*|.*_PROXY", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IsolatedGrok(Grok):
    """Applies `env` on top of `base_env`, which is a field so that every copy preserves it."""

    base_env: Mapping[str, str] = dataclasses.field(repr=False, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        inherited = os.environ if self.inherit_env else {}
        env = {
            **{name: inherited[name] for name in inherited if not _NEVER_INHERITED.fullmatch(name)},
            **self.base_env,
            **self.env,
        }
        for name in _REQUIRED_VARIABLES:
            if name in self.base_env and not env[name]:
                raise ValueError(f"`env` cannot unset {name}: the test kit's isolation needs it.")
        vars(self).update(env=env, inherit_env=False)
        super().__post_init__()
