"""Predicts a training run's memory with no GPU and no weights."""
