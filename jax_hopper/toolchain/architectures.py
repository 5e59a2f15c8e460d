"""What each exact GPU architecture has. A higher number does not have all that a lower one has."""

import enum
from typing import NamedTuple


class Feature(enum.Enum):
    """Each has its name, and a pattern that finds its use in a kernel's signature, Triton's IR, or PTX."""

    MMA = "bfloat16 tensor cores", r"\bmma\.sync\S*\.bf16"
    FLOAT8 = "float8 e4m3", r"[*<]fp8e4nv\b|f8E4M3FN\b|\.e4m3(x2)?\."
    TMA = "TMA", r"\btensordesc<|\bttng\.async_tma_|\bcp\.async\.bulk\b"
    CLUSTERS = "clusters of blocks", r"'num_ctas': [^1]|'num_ctas': 1\d|\bbarrier\.cluster\b"
    SETMAXNREG = "setmaxnreg", r"\bsetmaxnreg\.(inc|dec)\b"
    WGMMA = "wgmma", r"\bttng\.warp_group_dot|\bwgmma\.(mma_async|fence)\b"
    TCGEN05 = "tcgen05 and tensor memory", r"\bttng\.(tc_gen5|tmem)_|\btcgen05\.(alloc|mma|ld|st|fence)\b"
    GATHER = "TMA gather4", r"\bttng\.async_tma_gather\b|\.tile::gather4\b"
    CLUSTER_GATHER = "TMA gather4 into a cluster's shared memory", r"bulk(?=\S*::gather4\b)\S*\.shared::cluster\b"
    SCATTER = "TMA scatter4", r"\bttng\.async_tma_scatter\b|\.tile::scatter4\b"
    LAUNCH_CONTROL = "cluster launch control", r"\bttng\.clc_|\bclusterlaunchcontrol\.try_cancel\b"

    def __init__(self, title: str, pattern: str) -> None:
        self.title, self.pattern = title, pattern


class Architecture(NamedTuple):
    gpus: str
    shared_kibibytes: int  # That one block may use.
    features: frozenset[Feature] = frozenset()


def _with(names: str) -> frozenset[Feature]:
    return frozenset(Feature[name] for name in names.split())


_DATA_CENTRE_BLACKWELL = _with(
    "MMA FLOAT8 TMA CLUSTERS SETMAXNREG TCGEN05 GATHER CLUSTER_GATHER SCATTER LAUNCH_CONTROL"
)
_DESKTOP_BLACKWELL = _with("MMA FLOAT8 TMA CLUSTERS SETMAXNREG GATHER LAUNCH_CONTROL")

# By compute capability. The tests hold each row from sm_75 on to what the assembler accepts.
ARCHITECTURES = {
    60: Architecture("P100", 48),
    61: Architecture("GTX 10", 48),
    70: Architecture("V100", 96),
    75: Architecture("T4, RTX 20", 64),
    80: Architecture("A100", 163, _with("MMA")),
    86: Architecture("A10, RTX 30", 99, _with("MMA")),
    87: Architecture("Orin", 163, _with("MMA")),
    89: Architecture("L4, L40, RTX 40", 99, _with("MMA FLOAT8")),
    90: Architecture("H100, H200, GH200", 227, _with("MMA FLOAT8 TMA CLUSTERS SETMAXNREG WGMMA")),
    100: Architecture("B200, GB200", 227, _DATA_CENTRE_BLACKWELL),
    103: Architecture("B300, GB300", 227, _DATA_CENTRE_BLACKWELL),
    110: Architecture("Thor", 227, _DATA_CENTRE_BLACKWELL),
    120: Architecture("RTX 50", 99, _DESKTOP_BLACKWELL),
    121: Architecture("GB10", 99, _DESKTOP_BLACKWELL),
}


def name(capability: int) -> str:
    """The one spelling that both the PTX and the assembler are given. Code for an "a" runs on no other."""
    return f"sm_{capability}{'a' if capability >= 90 else ''}"


def those_with(feature: Feature) -> str:
    return ", ".join(f"{name(key)} ({row.gpus})" for key, row in ARCHITECTURES.items() if feature in row.features)
