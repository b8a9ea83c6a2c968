"""The exceptions, one for each kind of failure."""

from collections.abc import Sequence


class Error(RuntimeError):
    """Why a call failed. Its message names the first cause, and ranks by their number in the world.

    `InvalidArgumentError`, `UnsupportedError` and `CancelledError` leave the group as it was. Any other
    error from a call fails its group for good, on every rank.
    """

    ranks: Sequence[int] = ()
    """The ranks that it is about: those that disagreed, never came, left, were lost or aborted."""

    recent_calls: Sequence[str] = ()
    """This rank's last collectives in the group that failed, oldest first."""


class ConfigError(Error, ValueError):
    """A setting or an environment variable is missing or malformed."""


class SetupError(Error):
    """The ranks could not meet."""


class InvalidArgumentError(Error, ValueError):
    """An array, a root, a count or an operation is wrong, or the communicator is closed."""


class UnsupportedError(Error):
    """The device or the chosen algorithm cannot do this call."""


class CancelledError(Error):
    """The receive was cancelled before any message had matched it."""


class MismatchError(Error):
    """Two ranks made different calls."""


class DeadlineError(Error):
    """The call's timeout passed."""


class LeftError(Error):
    """A rank that the call needs has closed its communicator."""


class LostError(Error):
    """A rank died or fell silent."""


class AbortedError(Error):
    """A rank aborted the group, or was interrupted in a call."""


class DeviceError(Error):
    """A device failed."""


class LinkError(Error):
    """The system refused something that a link needs."""
