import _lowtide_testing
import pytest
import torch
import torch.distributed._functional_collectives

from lowtide._native import C

ROWS = _lowtide_testing.op_table()


def test_each_op_has_one_row():
    names = [name for name, _, _ in ROWS]
    assert len(names) == len(set(names)) > 0


def test_each_row_names_an_op_and_overloads_that_pytorch_has():
    missing = []
    for name, replaced, out in ROWS:
        space, op, *overloads = name.split(".")
        if space == "lowtide":
            continue
        packet = getattr(getattr(torch.ops, space), op, None)
        wanted = {*overloads, *replaced.split(), *out.split()}
        if packet is None or not wanted <= set(packet.overloads()):
            missing.append(name)
        elif out:
            assert any(argument.is_out for argument in getattr(packet, out)._schema.arguments), name
    assert missing == []


@pytest.mark.parametrize(
    ("op", "communicates"),
    [
        (torch.ops.c10d.allreduce_.default, True),
        (torch.ops._c10d_functional.all_reduce.default, True),
        ("_dtensor.shard_dim_alltoall.default", True),
        ("symm_mem.one_shot_all_reduce.default", True),
        (torch.ops.aten.scatter.src, False),
    ],
    ids=str,
)
def test_collectives_are_known_by_their_namespace(op, communicates):
    assert C.is_collective(str(op)) == communicates
