"""The errors that a caller's mistake raises. Each message names the value and the way out."""


class PallasiteError(ValueError):
    """A mistake in what Pallasite was given. The engine stays usable."""

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param  # the setting or option at fault, if it is a single one


class OptionError(PallasiteError):
    """An engine option is invalid, or cannot be met on this machine."""


class CheckpointError(PallasiteError):
    """A model cannot be found, is damaged, or needs something that Pallasite lacks."""


class RequestError(PallasiteError):
    """A prompt or its sampling settings are invalid."""


class ContextLengthError(RequestError):
    """A prompt and its output do not fit. Clients may trim the prompt and try again."""
