"""A training run: its folder, its checkpoints, its logs and its evaluations."""
