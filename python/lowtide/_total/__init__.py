"""`total_memory`: one limit for a model's weights, gradients, optimizer state and steps."""
