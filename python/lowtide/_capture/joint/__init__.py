"""The second stage of capture: that graph runs on fake tensors, forward and backward.

A recorder notes the ATen ops that eager would run, as the joint graph that the C++ side reads.
"""
