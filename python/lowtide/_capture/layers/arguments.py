"""The arguments and results of a layer's call, as Dynamo's variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import fx

from lowtide._capture.layers.fakes import is_ordinary, metadata
from lowtide._capture.layers.reads import Unrepeatable, is_a, lies_under, literal
from lowtide._integrations.transformers import is_dynamic_cache
from lowtide._torch.dynamo import SymNodeVariable, ValueMutationNew, variables

_TUPLE = variables.TupleVariable
_SEQUENCES = (_TUPLE, variables.ListVariable)


def fake_of(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def is_tensor(variable: Any) -> bool:
    return is_a(variable, variables.TensorVariable)


def is_cache(variable: Any) -> bool:
    """A Hugging Face cache that this call has made. A template uses nothing but its `update`."""
    if not is_a(variable, variables.UserDefinedObjectVariable) or variable.source is not None:
        return False
    return is_dynamic_cache(type(variable.value))


def reachable(tx: Any, roots: Iterable[Any]) -> dict[int, Any]:
    """The variables that those hold, by id, with the attributes that this call has given them."""
    attributes = tx.output.side_effects.store_attr_mutations
    by_id = {id(owner): list(values.values()) for owner, values in attributes.items()}
    found: dict[int, Any] = {}
    pending, seen = list(roots), dict[int, Any]()

    def note(variable: Any) -> None:
        found[id(variable)] = variable
        pending.extend(() if is_cache(variable) else by_id.pop(id(variable), ()))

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


Tensors = dict[fx.Node, Any]  # For each node of the traced call, the variable of another call's.


class Pattern:
    """A value of the traced call, which another call makes again from its own tensors."""

    def __init__(self, tx: Any, variable: Any, arguments: Arguments, layer: str) -> None:
        self._tx, self._arguments, self._layer = tx, arguments, layer
        self.nodes: list[fx.Node] = []  # Those of its tensors.
        self.filled: Callable[[Tensors], Any] = self._filler(variable)

    def _filler(self, variable: Any) -> Callable[[Tensors], Any]:
        variable, tx = variable.unwrap(), self._tx
        is_own = variable.source is not None and lies_under(variable.source, self._layer)
        if is_own or (variable.source is None and not variable.is_realized()):
            variable = variable.realize()  # Now it is among what has been read of the layer.
        if is_a(variable, variables.ConstantVariable) and (is_own or variable.source is None):
            return lambda _: variables.ConstantVariable.create(variable.value)
        is_operand = any(variable is operand for operand in self._arguments.operands)
        is_given = id(variable) in self._arguments.reach and type(variable) is not _TUPLE
        if is_own or (not is_given and variable in tx.output.side_effects.store_attr_mutations):
            raise Unrepeatable
        if variable.source is not None or (is_given and not is_operand):
            if is_given and type(variable) is variables.ListVariable and variable.source is None:
                raise Unrepeatable  # Another call has another list.
            return lambda _: variable
        if type(variable) is variables.TensorVariable:
            self.nodes.append(node := variable.as_proxy().node)
            return lambda tensors: tensors[node]
        if type(variable) is variables.ConstDictVariable:
            pairs = [(self._filler(k.vt), self._filler(v)) for k, v in variable.items.items()]
            return lambda tensors: variables.ConstDictVariable(
                {key(tensors): value(tensors) for key, value in pairs},
                mutation_type=ValueMutationNew(),
            )
        if type(variable) not in _SEQUENCES:
            raise Unrepeatable
        parts = [self._filler(item) for item in variable.items]
        return lambda tensors: type(variable)(
            [part(tensors) for part in parts],
            mutation_type=None if type(variable) is _TUPLE else ValueMutationNew(),
        )
