"""PythonOps: autograd.Functions that stay opaque nodes of the graph."""
