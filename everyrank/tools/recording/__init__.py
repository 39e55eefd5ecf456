"""Recording a rank's training through PyTorch's hooks, for `verify` and the puzzles to judge."""
