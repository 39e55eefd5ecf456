"""Recording a rank's training through PyTorch's hooks, for `verify` and the puzzles to judge.

Each run has a process of its own, so no hook is ever removed.
"""
