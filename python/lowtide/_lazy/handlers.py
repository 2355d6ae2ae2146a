"""The PyTorch functions that need only a chunk of lazy rows at a time, by name.

Each handler takes the function and its arguments, with Rows in place of lazy tensors. It returns
Rows, a View, a tuple of these, an ordinary result, or NotImplemented.
"""

from __future__ import annotations

from typing import Any

from lowtide._lazy import indexing, mapping, reductions
from lowtide._lazy.mapping import Function
from lowtide._lazy.rows import Rows


def _for_each(names: str, handler: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), handler)


_COPIES = _for_each("detach data", indexing.detached) | _for_each(
    "clone contiguous", indexing.copied
)
_PERMUTATIONS = dict.fromkeys(indexing.PERMUTATIONS, indexing.regrouped)
# These work on a single row too. For the rest, that row is simply computed.
SELECTIONS: dict[str, Function] = {
    "__getitem__": indexing.indexed,
    **_COPIES,
    **_PERMUTATIONS,
    **_for_each(
        "view reshape flatten unflatten squeeze unsqueeze narrow select split chunk unbind "
        "split_with_sizes",
        indexing.regrouped,
    ),
}
# These work on rows that a transpose has moved out of the last dimension too.
TRANSPOSED: dict[str, Function] = {
    **_COPIES,
    **_PERMUTATIONS,
    **_for_each("to type type_as float double half bfloat16 cpu", mapping.cast),
    **_for_each("softmax log_softmax cumsum logcumsumexp", mapping.scanned),
    **_for_each("cross_entropy nll_loss", reductions.class_loss),
}
_ELEMENTWISE = _for_each(
    "add sub subtract rsub mul multiply div divide true_divide neg negative pow square sqrt rsqrt "
    "reciprocal abs sign exp expm1 log log1p log2 tanh sigmoid logsigmoid log_sigmoid softplus "
    "relu gelu silu clamp clip clamp_min clamp_max maximum minimum logaddexp lerp xlogy "
    "special_xlogy special_entr where masked_fill nan_to_num isnan isinf isfinite isneginf "
    "eq ne lt le gt ge "
    "logical_and logical_or logical_not __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ "
    "__invert__ __radd__ __rsub__ __rmul__ __rdiv__ __truediv__ __rtruediv__ __pow__ __rpow__ "
    "__neg__",
    mapping.elementwise,
)
HANDLERS: dict[str, Function] = {
    **SELECTIONS,
    **TRANSPOSED,
    **_ELEMENTWISE,
    "index_select": indexing.selected,
    "stack": mapping.stacked,
    **_for_each("cat concat", mapping.joined),
    **_for_each(
        "argmax argmin logsumexp gather median count_nonzero var_mean std_mean",
        reductions.along_rows(),
    ),
    **_for_each("take_along_dim norm linalg_vector_norm", reductions.along_rows(position=1)),
    **_for_each("topk kthvalue", reductions.along_rows(position=1, default=-1)),
    **_for_each("max min amax amin", reductions.extreme),
    **_for_each("var std", reductions.spread),
    **_for_each("sum mean any all", reductions.total),
    **_for_each("matmul __matmul__ mm linear", reductions.product),
    **_for_each(
        "kl_div mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits",
        reductions.pointwise_loss,
    ),
}
_OPERATORS = {
    "__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__idiv__": "div_",
    "__itruediv__": "div_", "__ipow__": "pow_",
}  # fmt: skip


def written(name: str, function: Function, rows: Rows, *args: Any, **kwargs: Any) -> Any:
    """What the rows are after an in-place function, or NotImplemented."""
    if name == "__setitem__":
        return indexing.assigned(rows, *args)
    if _OPERATORS.get(name, name).removesuffix("_") not in _ELEMENTWISE or "out" in kwargs:
        return NotImplemented
    return mapping.elementwise(
        lambda c, *a, **k: function(c.clone(), *a, **k), rows, *args, **kwargs
    )
