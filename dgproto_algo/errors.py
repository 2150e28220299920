"""The errors and warnings that reach users as plain lines, with no traceback."""

import sys
from collections.abc import Callable, Iterable


class DgprotoError(Exception):
    """A failure whose message says all there is to say."""

    exit_code = 1


class UserError(DgprotoError, ValueError):
    """Input that cannot be used. The message names the cause."""

    exit_code = 2


class DivergedError(DgprotoError, FloatingPointError):
    """A loss became NaN or infinite."""

    def __init__(self, what: str) -> None:
        super().__init__(f"training diverged: {what} is NaN or infinite; try a lower lr")


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known name most like ``name``, ignoring case, if any is close."""
    import difflib

    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """Return the error for a name that is not among ``known``, with the nearest one."""
    known = list(known)
    match = nearest(str(name), known)
    hint = f"did you mean {match!r}?" if match else f"choose from {', '.join(known)}"
    return UserError(f"unknown {kind} {name!r}; {hint}")


def some(items: Iterable[object], most: int = 5) -> str:
    """Join the first few ``items`` for a message, and count the rest."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command, and turn the failures that are no bug of ours into a line and an exit code."""
    try:
        return command() or 0
    except BrokenPipeError:  # as in `| head`
        return 141
    except (DgprotoError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
