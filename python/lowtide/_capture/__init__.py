"""Turns a module's call into one forward and backward graph.

Dynamo reads the Python, and provides the guards and the replay of side effects. Its graph of
PyTorch calls then runs on fake tensors, forward and backward, while a recorder notes the ATen ops
that eager would run. Every use of Dynamo and of fake tensors is in this package.
"""
