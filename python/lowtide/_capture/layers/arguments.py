"""The arguments and results of a layer's call, as Dynamo's variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables.tensor import SymNodeVariable

from lowtide._capture.layers.fakes import is_ordinary, metadata
from lowtide._capture.layers.reads import Unrepeatable, is_a, literal

_SEQUENCES = (variables.TupleVariable, variables.ListVariable)


def fake_of(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def is_tensor(variable: Any) -> bool:
    return is_a(variable, variables.TensorVariable)


def reachable(tx: Any, roots: Iterable[Any]) -> dict[int, Any]:
    """The variables that those hold, by id, with the attributes that this call has given them."""
    attributes = tx.output.side_effects.store_attr_mutations
    by_id = {id(owner): list(values.values()) for owner, values in attributes.items()}
    found: dict[int, Any] = {}
    pending, seen = list(roots), dict[int, Any]()

    def note(variable: Any) -> None:
        found[id(variable)] = variable
        pending.extend(by_id.pop(id(variable), ()))

    while pending:
        variables.VariableTracker.visit(note, pending.pop(), seen)
    return found


class Arguments:
    """Two calls with one `key` differ only in which tensors their `operands` are.

    `changed` has, by id, the objects from outside the model's call that it has changed so far.
    """

    def __init__(self, tx: Any, args: Any, kwargs: Any, changed: dict[int, Any]) -> None:
        self._leaves: list[Any] = []
        shape = [self._flatten(item) for item in (*args, *kwargs.values())], *kwargs
        opaque = [item for item in self._leaves if not is_tensor(item)]
        # A tensor that the layer can also find in another way is no mere operand.
        fixed = reachable(tx, [*changed.values(), *opaque])
        self.fixed_nodes = {v.as_proxy().node for v in fixed.values() if is_tensor(v)}
        self._fixed = {id(node.meta["example_value"]) for node in self.fixed_nodes}
        self._attributes = tx.output.side_effects.store_attr_mutations
        self.operands: list[Any] = []
        self.key = shape, [self._key(item) for item in self._leaves]
        given = reachable(tx, [*args, *kwargs.values()])
        self.reach = fixed | given  # What the layer could read, beside objects that are unchanged.
        held = (v for key, v in self.reach.items() if key in given or key not in changed)
        self.sources = [variable.source for variable in held if variable.source is not None]

    def _flatten(self, variable: Any) -> Any:
        variable = variable.unwrap()
        if type(variable) in _SEQUENCES and variable.source is None:
            return type(variable), *map(self._flatten, variable.items)
        self._leaves.append(variable)
        return None

    def _key(self, variable: Any) -> Any:
        if variable.source is not None:
            return variable.source.name
        if is_a(variable, variables.ConstantVariable):
            return "constant", literal(variable.value)
        if is_a(variable, SymNodeVariable):
            return metadata(variable.sym_num)
        if type(variable) is variables.TensorVariable and variable not in self._attributes:
            fake = fake_of(variable)
            if is_ordinary(fake) and id(fake) not in self._fixed:
                self.operands.append(variable)
                same = next(i for i, other in enumerate(self.operands) if fake_of(other) is fake)
                return same, metadata(fake)
        if is_tensor(variable):
            self.fixed_nodes.add(variable.as_proxy().node)
        return id(variable)


Builder = Callable[[list[Any], list[Any]], Any]


def result_builder(
    tx: Any, result: Any, arguments: Arguments, made: set[fx.Node], outputs: list[fx.Node]
) -> Builder:
    """Makes the result again from another call's operands and `outputs`, which this fills."""
    result = result.realize()
    for index, operand in enumerate(arguments.operands):
        if result is operand:
            return lambda operands, _: operands[index]
    if is_a(result, variables.ConstantVariable):
        return lambda *_: variables.ConstantVariable.create(result.value)
    if id(result) in arguments.reach and is_tensor(result):
        return lambda *_: result
    if result.source is not None or result in tx.output.side_effects.store_attr_mutations:
        raise Unrepeatable
    if type(result) is variables.TensorVariable and (node := result.as_proxy().node) in made:
        if node not in outputs:
            outputs.append(node)
        return lambda _, tensors: tensors[outputs.index(node)]
    is_new_list = type(result) is variables.ListVariable and id(result) not in arguments.reach
    if not (is_new_list or type(result) is variables.TupleVariable):
        raise Unrepeatable
    parts = [result_builder(tx, item, arguments, made, outputs) for item in result.items]
    return lambda *given: type(result)(
        [part(*given) for part in parts],
        mutation_type=variables.base.ValueMutationNew() if is_new_list else None,
    )
