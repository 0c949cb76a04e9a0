"""Failures that are shown to the user as they are."""


class EngineError(Exception):
    """Its message names the cause and, where there is one, the remedy."""


class RequestError(EngineError):
    """A request is at fault. `field` names the part, such as `top_p` or `messages[2].content`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(field, message)
        self.field = field

    def __str__(self) -> str:
        return str(self.args[1])


def cause_of(error: Exception) -> str:
    """The system's words, without the number or the address that a socket's error adds."""
    return str(getattr(error, "strerror", error)).partition(" (while")[0]
