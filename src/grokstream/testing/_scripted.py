"""The real CLI with a temporary home directory, connected to a scripted model."""

import itertools
import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from msgspec.structs import replace

from grokstream import Grok, Snapshot

from ._isolation import IsolatedGrok
from ._request import Request
from ._script import Call, Reply, Step, convert_to_reply
lazy from ._playback import Playback
lazy from ._recording import read_recording
lazy from ._server import ModelServer

type ScriptEntry = Step | Callable[[Request], Step]

_CONFIG_TEMPLATE = """\
[cli]
auto_update = false
[features]
telemetry = false
remote_fetch = {remote_fetch}
[models]
max_retries = 2
"""
_MODEL_TEMPLATE = """\
[model.{name}]
model = "{name}-model"
base_url = "{url}"
env_key = "XAI_API_KEY"
context_window = 256000
supports_reasoning_effort = true
"""
_PLAN_PATH = re.compile(r"(?:Write your plan to|A plan file exists at) (/.*?/plan\.md)")


class Scripted:
    """The real CLI against a model that follows a script, with no account and no cost.

    ```python
    with Scripted(Call.read("notes.txt"), "They are short.") as kit:
        result = await kit.grok().run("Read the notes")
    ```

    The CLI gets a temporary home directory and inherits only `PATH`, so it finds no real key or
    login. Every URL in its configuration points to the script's server on 127.0.0.1.

    Args:
        script: The model's replies, in order. Or one function that returns the reply to each
            `Request`, for concurrent runs. It is called in a thread.
        executable: The CLI. The default is the one that `Grok().which()` finds.
        config: More TOML for the CLI's `config.toml`.
        models: The names of more models to define. They share the script.
        backend: With `"chat_completions"`, the default model is the self-hosted `"scripted"`.
            With `"responses"`, it is the CLI's bundled hosted model, which has hosted searches.
        remote_settings: The JSON that the server returns for `/settings`, as the hosted service
            does. `None` disables the CLI's remote fetches.

    Attributes:
        workspace: An empty directory, the default `cwd`.
        home: The temporary `$GROK_HOME`.
        url: The server's base URL, which ends in `/v1`.
        env: The complete environment for a program under test, in which a plain `Grok()` finds
            this CLI and this script.
        requests: The requests of the agent and its subagents.
        side_requests: The CLI's other requests, such as for a title or for compaction. The server
            answers them without the script.
    """

    def __init__(
        self,
        *script: ScriptEntry,
        executable: str | os.PathLike[str] | None = None,
        config: str = "",
        models: Sequence[str] = (),
        backend: Literal["chat_completions", "responses"] = "chat_completions",
        remote_settings: Mapping[str, Any] | None = None,
    ) -> None:
        if backend not in ("chat_completions", "responses"):
            raise ValueError(f'`backend` must be "chat_completions" or "responses": {backend!r}')
        self.executable = Grok(executable=executable).which()
        self._script = deque(script)
        self._playback: Playback | None = None
        self._script_lock = threading.Lock()
        self._directory = tempfile.TemporaryDirectory(prefix="grokstream-kit-")
        root = Path(self._directory.name).resolve()
        self.workspace, self.home = root / "workspace", root / "home" / ".grok"
        self.workspace.mkdir()
        self.home.mkdir(parents=True)
        (root / "bin").mkdir()
        (root / "bin" / "grok").symlink_to(self.executable)

        self._server = ModelServer(self._get_reply, remote_settings)
        self.requests, self.side_requests = self._server.requests, self._server.side_requests
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

        toml = _CONFIG_TEMPLATE.format(remote_fetch=str(remote_settings is not None).lower())
        if backend == "chat_completions":
            toml += 'default = "scripted"\n'
            models = ("scripted", *models)
        for name in models:
            toml += _MODEL_TEMPLATE.format(name=name, url=self.url)
            toml += 'api_backend = "responses"\n' if backend == "responses" else ""
        (self.home / "config.toml").write_text(toml + config, "utf-8")
        self.env = {
            "PATH": f"{root / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "HOME": str(self.home.parent),
            "GROK_HOME": str(self.home),
            "XAI_API_KEY": "scripted-dummy-key",
            "GROK_DISABLE_AUTOUPDATER": "1",
            "GROK_TELEMETRY_ENABLED": "0",
            "GROK_TURN_TRANSIENT_RETRY": "0",  # Otherwise a scripted HTTP 500 takes 45 s to fail.
            "GROK_CLI_CHAT_PROXY_BASE_URL": self.url,
            "GROK_XAI_API_BASE_URL": self.url,
        }

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot, **options: Any) -> Self:
        """A kit whose model repeats the replies of a real session, so that its tools run again.

        Raises `ValueError` if the session was compacted, because its early replies are lost.

        Args:
            snapshot: The session, with its subagents.
            options: Keyword arguments for `Scripted`. `backend` defaults to `"responses"` if the
                session has hosted searches.
        """
        recording = read_recording(snapshot)
        if recording.has_hosted_calls:
            options.setdefault("backend", "responses")
        kit = cls(**options)
        kit._playback = Playback(recording, kit.home, kit.workspace)
        return kit

    def grok(self, **settings: Any) -> Grok:
        """A `Grok` that uses the script. `env` is applied on top of the kit's, in copies too."""
        defaults: dict[str, Any] = {
            "executable": self.executable,
            "cwd": self.workspace,
            "inherit_env": False,
        }
        return IsolatedGrok(base_env=dict(self.env), **defaults | settings)

    def add(self, *script: ScriptEntry) -> None:
        """Append to the script. A function answers every request while it is the last entry."""
        self._script.extend(script)

    def add_loop(self, step: Step = "") -> None:
        """Answer every remaining request with `step` and a tool call, so that the turn never ends.

        Each call reads a different missing file, because the CLI stops a turn of identical calls.
        """
        reply = convert_to_reply(step)
        calls = map(Call.read, map("loop-{}.txt".format, itertools.count(1)))
        self.add(lambda _: replace(reply, calls=[*reply.calls, next(calls)]))

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Like `from_snapshot`, for an existing kit. The session's replies precede the script."""
        if self._playback and self._playback.unused_replies:
            raise ValueError("The previous `snapshot` of this kit still has unused replies.")
        self._playback = Playback(read_recording(snapshot), self.home, self.workspace)

    @property
    def unused_replies(self) -> list[Step]:
        """The replies that no request has consumed. Functions are not included."""
        recorded = self._playback.unused_replies if self._playback else []
        return [*recorded, *(entry for entry in self._script if not callable(entry))]

    def assert_finished(self) -> None:
        """Raise the script's first error, or `AssertionError` if there are `unused_replies`."""
        self._raise_script_error()
        if unused := self.unused_replies:
            raise AssertionError(
                f"The script has {len(unused)} unused replies after {len(self.requests)} "
                f"requests. The first is {unused[0]!r:.200}"
            )

    def close(self) -> None:
        """Stop the server and remove the temporary directories."""
        self._server.close()
        self._directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """Close, and raise the script's first error, such as a request with no reply left."""
        self.close()
        if isinstance(error, Exception | None):
            self._raise_script_error()

    def _raise_script_error(self) -> None:
        errors, self._server.script_errors = self._server.script_errors, []
        if errors:
            raise errors[0]

    def _get_reply(self, request: Request) -> Reply:
        # A hosted search does not end a response, so the next entry continues the same one.
        searches = []
        with self._script_lock:
            if self._playback and (recorded := self._playback.pop_reply(request)):
                return recorded
            while isinstance(entry := self._pop_entry(), Call) and entry.hosted:
                searches.append(entry)
        reply = convert_to_reply(entry(request) if callable(entry) else entry)
        calls = [expanded for call in reply.calls for expanded in _expand_plan(call, request)]
        return replace(reply, text=[*searches, *reply.text], calls=calls)

    def _pop_entry(self) -> ScriptEntry:
        if not self._script:
            raise AssertionError(f"The script has no reply for request {len(self.requests)}")
        is_reusable = len(self._script) == 1 and callable(self._script[0])
        return self._script[0] if is_reusable else self._script.popleft()


def _expand_plan(call: Call, request: Request) -> list[Call]:
    """`exit_plan_mode` takes no arguments: it submits the plan file that the CLI has named."""
    if call.name != "exit_plan_mode" or "plan" not in call.arguments:
        return [call]
    paths = _PLAN_PATH.findall("\n".join([*request.texts("user"), *request.texts("tool")]))
    if not paths:
        raise AssertionError("`Call.plan` needs plan mode, but the request names no plan file.")
    return [Call.write(paths[-1], call.arguments["plan"]), Call("exit_plan_mode")]
