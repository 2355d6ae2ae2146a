"""The capture ladder: the whole model as one graph; else each layer as one; else eager blocks."""
