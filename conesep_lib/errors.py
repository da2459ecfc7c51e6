"""The one exception that users are meant to read."""


class ConeSepError(Exception):
    """A problem with settings, files or hardware. The message names the cause and the remedy."""
