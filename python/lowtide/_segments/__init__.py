"""A step that is not one graph: Python runs it, in segments that are graphs or recorded stretches."""
