"""The names of PyTorch's that are not public, and so may change with any release.

No other package imports one. `patches` lists those that Lowtide replaces for a while.
"""
