"""The errors that callers handle."""


class OutlayError(Exception):
    """The base of Outlay's errors. The message is one line that names the cause."""


class UsageError(OutlayError, ValueError):
    """The call was wrong, and nothing was spent on it."""


class ProtocolError(OutlayError):
    """The peer sent something that the protocol doesn't allow."""


class Disconnected(OutlayError):
    """The peer is gone."""
