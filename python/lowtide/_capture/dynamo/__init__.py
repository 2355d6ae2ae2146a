"""The first stage of capture: Dynamo reads the Python, and gives a graph of PyTorch calls."""
