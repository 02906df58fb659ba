"""The states of an ACP session and of a turn, and their transitions."""

from enum import Enum, auto


class SessionState(Enum):
    NEW = auto()
    UNLOADED = auto()
    """Locked, and not in a CLI: before the first turn, or after the CLI has gone."""
    LOADING = auto()
    LOADED = auto()
    CLOSED = auto()


class TurnState(Enum):
    NEW = auto()
    PREPARING = auto()
    PROMPTING = auto()
    """The prompt has been sent, so the turn is never repeated."""
    ENDING = auto()
    DONE = auto()


_TRANSITIONS: dict[Enum, set[Enum]] = {
    SessionState.NEW: {SessionState.UNLOADED, SessionState.CLOSED},
    SessionState.UNLOADED: {SessionState.LOADING, SessionState.CLOSED},
    SessionState.LOADING: {SessionState.LOADED, SessionState.UNLOADED, SessionState.CLOSED},
    SessionState.LOADED: {SessionState.UNLOADED, SessionState.CLOSED},
    SessionState.CLOSED: set(),
    TurnState.NEW: {TurnState.PREPARING, TurnState.DONE},
    TurnState.PREPARING: {TurnState.PROMPTING, TurnState.ENDING},
    TurnState.PROMPTING: {TurnState.ENDING},
    TurnState.ENDING: {TurnState.DONE},
    TurnState.DONE: set(),
}


def check_transition[State: Enum](current: State, target: State) -> State:
    if target not in _TRANSITIONS[current]:
        raise RuntimeError(f"Invalid transition from {current} to {target}")
    return target
