"""Gives an autograd.Function that holds a head, such as TRL's, a chunk of its rows at a time.

`probe` shows on a few rows that this is safe, `function` does it, and `chunker` asks the budget.
"""
