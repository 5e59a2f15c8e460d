"""The one exception of the toolchain."""


class ToolchainError(RuntimeError):
    """A kernel cannot be built for, or run on, this machine."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"
