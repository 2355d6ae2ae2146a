"""Turns a module's call into one forward and backward graph.

`dynamo` reads the Python, and provides the guards and the replay of side effects. `joint` then
records the ATen ops. A `region` holds the captures of one function, and picks one for each call.
"""
