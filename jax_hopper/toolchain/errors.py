"""The one exception that the toolchain raises."""


class ToolchainError(RuntimeError):
    """A kernel cannot be built for, or run on, this machine. The message gives the cause and the remedy."""
