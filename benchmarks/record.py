"""The file that holds a run: the GPU, the versions, and each suite's raw rows."""

import dataclasses
import json
from pathlib import Path
from typing import Any

FORMAT = "jax_hopper benchmark 1"

# Records store these names, so they cannot change.
OURS = "jax_hopper"
FORWARD, BACKWARD, BOTH = "forward", "backward", "forward and backward"

type Row = dict[str, Any]


class RecordError(Exception):
    """Its message says all that a user needs."""


@dataclasses.dataclass
class Record:
    gpu: str
    versions: dict[str, str | None]  # The driver's too. None is a package that is not installed.
    suites: dict[str, list[Row]] = dataclasses.field(default_factory=dict)

    def machine(self) -> str:
        return f"{self.gpu}; {', '.join(f'{name} {x or "not installed"}' for name, x in self.versions.items())}"

    def differences(self, other: "Record") -> list[str]:
        own, others = ({"GPU": x.gpu, **x.versions} for x in (self, other))
        return [f"{x} {own.get(x)} against {others.get(x)}" for x in own | others if own.get(x) != others.get(x)]

    def save(self, path: Path) -> None:
        """With a line for each row, and in one step, so that an interruption leaves the earlier file whole."""
        head = json.dumps({"format": FORMAT, "gpu": self.gpu, "versions": self.versions}, indent=1).removesuffix("\n}")
        suites = ",\n".join(f'  "{name}": [\n{",\n".join(map(_line, rows))}\n  ]' for name, rows in self.suites.items())
        draft = path.with_name(f"{path.name}.part")
        try:
            draft.write_text(f'{head},\n "suites": {{\n{suites}\n }}\n}}\n', "utf-8")
            draft.replace(path)
        except OSError as error:
            raise RecordError(f"{path} cannot be written: {error.strerror}.") from error


def failure_reason(error: Exception) -> str:
    """Why a baseline failed, as a row holds it."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:200]}"


def _line(row: Row) -> str:
    rounded = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.5g}"))
    return f"   {json.dumps(rounded, ensure_ascii=False)}"


def load(path: Path) -> Record:
    try:
        fields = json.loads(path.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise RecordError(f"{path} cannot be read as JSON: {error}") from error
    match fields:
        case {"format": form, "gpu": str(gpu), "versions": dict(versions), "suites": dict(suites)} if form == FORMAT:
            return Record(gpu, versions, suites)
    raise RecordError(f"{path} is not a benchmark's record in the format {FORMAT!r}.")
