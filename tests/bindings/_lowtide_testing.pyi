from collections.abc import Sequence

from lowtide._C import Session

def plan_trace(
    bytes: Sequence[int],
    inputs: Sequence[int],
    outputs: Sequence[int],
    nodes: Sequence[tuple[Sequence[int], Sequence[int], float, int, bool, bool]],
    budget: int | None,
    /,
) -> tuple[list[int], int]:
    """A schedule and its peak. Each node is (reads, writes, seconds, scratch, backward, random).

    A budget of None asks for the smallest plan.
    """

def plan_offsets(buffers: Sequence[tuple[int, int, int]], /) -> tuple[list[int], int, int]:
    """The offsets, the block's size and its lower bound, for (begin, end, bytes) each."""

def cuda_launches(
    graph_text: str, multiprocessors: int, shared_bytes: int, /
) -> list[tuple[list[str], str, int, int, int]]:
    """For each launch of a fused node: its ops, its source, and the byte counts of a CudaLaunch."""

def op_table() -> list[tuple[str, str, str]]:
    """Each row's op, the overloads that its `out` overload replaces, and that overload."""

def graph_text(session: Session, /) -> str:
    """The graph that the latest call ran."""
