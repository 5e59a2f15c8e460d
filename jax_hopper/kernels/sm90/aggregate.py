"""`gluon.aggregate`, with a type that tells checkers of the constructor that it makes."""

from typing import cast, dataclass_transform

from triton.experimental import gluon


@dataclass_transform()
def aggregate[Class](cls: type[Class]) -> type[Class]:
    return cast(type[Class], gluon.aggregate(cls))
