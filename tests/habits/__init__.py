"""The habit matrix: things that real scripts do, each run with every technique that it can touch.

A habit is a function in one of the `of_*.py` files, marked with `@habit`. It runs once as stock
PyTorch and once for each technique, and both runs must end alike. See docs/development.md.
"""
