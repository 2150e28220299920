"""The errors and warnings that reach users as plain lines, with no traceback."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping


class DgprotoError(Exception):
    """A failure that a command reports as one message, with no traceback, and exit code 1."""

    exit_code = 1


class UserError(DgprotoError, ValueError):
    """Input that cannot be used. The message names the cause, and a command exits with code 2."""

    exit_code = 2


class DifferentRunError(UserError):
    """The output folder holds a run with other settings, code or data."""


class DivergedError(DgprotoError, FloatingPointError):
    """A loss became NaN or infinite."""

    def __init__(self, what: str) -> None:
        """Make the message, in which ``what`` names the quantity that is NaN or infinite."""
        advice = "try a lower lr, or check any code of yours that computes it"
        super().__init__(f"training diverged: {what} is NaN or infinite; {advice}")


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known name most like ``name``, ignoring case, if any is close."""
    import difflib

    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """Return a UserError for an unknown name, which suggests the nearest known one or lists all."""
    known = list(known)
    match = nearest(str(name), known)
    hint = f"did you mean {match!r}?" if match else f"choose from {', '.join(known)}"
    return UserError(f"unknown {kind} {name!r}; {hint}")


def some(items: Iterable[object], most: int = 5) -> str:
    """Return the first ``most`` items as text for a message, as in ``a, b and 3 more``."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def left_out_lines(reasons: Mapping[str, str], most: int = 3) -> list[str]:
    """Return a line for each reason why files were left out, with the first ``most`` of the files.

    ``reasons`` has each file's reason. Any detail after a colon in it is dropped.
    """
    by_reason = defaultdict(list)
    for path, reason in reasons.items():
        by_reason[reason.partition(":")[0]].append(path)
    return [
        f"Left out, {reason} ({len(paths):,}): {some(paths, most)}"
        for reason, paths in by_reason.items()
    ]


def warn(message: str) -> None:
    """Print the message to standard error, after ``warning:``."""
    print(f"warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn an out-of-memory error of the CPU or GPU into a DgprotoError that gives advice.

    PyTorch raises several classes for a lack of memory, so the error's text is checked too.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        advice = "lower batch_size or image_size"
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise DgprotoError(f"out of memory; {advice}") from error
        is_gpu = "out of memory" in str(error) or "_STATUS_ALLOC_FAILED" in str(error)
        if not is_gpu and type(error).__name__ != "OutOfMemoryError":
            raise
        raise DgprotoError(
            f"the GPU is out of memory; run fewer jobs on it, {advice}, or drop --data_on_device"
        ) from error


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command and return its exit code. Expected failures print a line, not a traceback."""
    try:
        with explaining_memory():
            return command() or 0
    except BrokenPipeError:  # as in `| head`
        return 141
    except (DgprotoError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
