"""Captures a call for a device that need not be there, from a model that need have no weights.

Dynamo is left out, as there is no call to guard or replay: the model's own Python runs on fake
tensors, under the same recorder. So an autograd.Function appears as the ops inside it.
"""
