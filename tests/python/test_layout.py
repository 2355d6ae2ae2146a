"""The package's imports run one way, and PyTorch's private names stay in one place."""

import ast
import graphlib
import re
from pathlib import Path

import lowtide

PACKAGE = Path(lowtide.__file__).parent
TREES = {
    ".".join(("lowtide", *path.relative_to(PACKAGE).with_suffix("").parts)): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_itself_through_others():
    def modules_of(name):
        parent = name.rpartition(".")[0] if name != "lowtide._C" else ""  # The extension.
        return [m for m in (name, parent, f"{parent}.__init__") if m in TREES][:1]

    graph = {
        module: {found for name in imported_names(tree) for found in modules_of(name)}
        for module, tree in TREES.items()
    }
    order = [*graphlib.TopologicalSorter(graph).static_order()]
    assert order.index("lowtide._errors") < order.index("lowtide._module")


def test_only_one_package_names_what_is_private_in_pytorch():
    private = re.compile(r"(torch|fx)(\.\w+)*\._[a-zA-Z]")
    found = {
        (module, name)
        for module, tree in TREES.items()
        for name in (
            *imported_names(tree),
            *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)),
        )
        if private.match(name) and not name.startswith("torch.ops.")
    }
    assert found
    assert {entry for entry in found if not entry[0].startswith("lowtide._torch.")} == set()
