"""What rank 0 tells the workers, and what they answer."""

from typing import TYPE_CHECKING, Any, Dict, List, NamedTuple, Optional, Tuple

if TYPE_CHECKING:
    from din_parallel.engine.variables import Parcel
    from din_parallel.graph.plan import Plan, Share


class LoadPlan(NamedTuple):
    session: int
    config: bytes
    plan: "Plan"
    op_libraries: Tuple[str, ...] = ()


class StoreVariables(NamedTuple):
    session: int
    parcels: List["Parcel"]


class Checksum(NamedTuple):
    session: int
    variables: List[str]


class RunStep(NamedTuple):
    session: int
    plan: str
    share: "Share"
    feeds: Dict[str, Any]
    trial: bool
    local_rng: bool = False


class CloseSession(NamedTuple):
    session: int


class WarmUp(NamedTuple):
    """The script has imported TensorFlow, so the workers had better do so too."""


class ForbidTf32(NamedTuple):
    pass


class Rest(NamedTuple):
    """Stop Horovod until a step needs it again."""


class Exit(NamedTuple):
    pass


class Failure(NamedTuple):
    """An exception, in a form that can travel."""

    rank: int
    # TensorFlow's status code, or None for any other exception.
    code: Optional[int]
    message: str


class Reply(NamedTuple):
    value: Any = None
    failure: Optional[Failure] = None
