"""The exceptions that carry no result. `RunError` and `BatchError` are beside `RunResult`."""


class GrokError(Exception):
    """The base of grokstream's exceptions.

    ```text
    GrokError           the CLI could not be started
    ├── GrokNotFound    there is no CLI to run
    ├── RunError        a run failed
    ├── BatchError      a batch could not start all of its jobs
    ├── SessionError    a session cannot be captured, loaded or continued safely
    └── ApplyError      changes do not apply to a directory
    ```

    An invalid setting or argument is a `ValueError` or a `TypeError`, before anything starts.
    """


class GrokNotFound(GrokError):
    """The Grok Build CLI is not installed, or is not where `executable` says."""


class SessionError(GrokError):
    """A session or a snapshot is missing, corrupt, in use or out of date."""


class ApplyError(GrokError):
    """`Changes.apply` changed nothing. The message names the files that conflict."""
