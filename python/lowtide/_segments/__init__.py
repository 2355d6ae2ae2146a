"""A step that is not one graph. Python runs it in segments: graphs, and recorded stretches."""
