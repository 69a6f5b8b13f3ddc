"""The one error that users are expected to meet."""


class UserError(ValueError):
    """Bad input or a bad setting. The message is one line that names the cause and, if possible, the fix."""


def require(condition: object, message: str) -> None:
    """Raise a `UserError` unless `condition` holds."""
    if not condition:
        raise UserError(message)
