"""Captures equal layers once.

`calls` decides which of a model's module calls repeat a `template`, from their `arguments` and from
the `reads` that Dynamo made of that one. Each becomes a `site` in Dynamo's graph, whose ops
`stamps` records once and repeats in the joint graph.
"""
