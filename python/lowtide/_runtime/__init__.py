"""What all the graphs of one wrapper share as they run: sessions, caches, devices, optimizers."""
