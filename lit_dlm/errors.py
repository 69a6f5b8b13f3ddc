"""The errors that users are expected to meet."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input or a bad setting. The message is one line that names the cause and, if possible, the fix."""


class SharedError(UserError):
    """An error that every rank raises, so that one of them is enough to report it."""


class Interrupted(Exception):
    """A signal asked the work to stop, and it has."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number  # as a shell reports it


def require(condition: object, message: str) -> None:
    """Raise a `UserError` unless `condition` holds."""
    if not condition:
        raise UserError(message)


def did_you_mean(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence to add to a message, with the space before it."""
    known = list(known)
    # The right name in the wrong section is a likelier slip than a near name in the right one.
    misplaced = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    longer = [other for other in known if name and other.startswith(name)]
    close = misplaced or get_close_matches(name, known, 1, cutoff=0.7) or longer[:1]
    return f" Did you mean {' or '.join(close)}?" if close else f" {otherwise}".rstrip()


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def explain_out_of_memory(work: str, settings: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an exception class for this. The CPU and MPS raise a plain RuntimeError.
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise UserError(f"Ran out of memory while {work}: lower {settings}.") from error
        raise
