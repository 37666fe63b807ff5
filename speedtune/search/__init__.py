"""Spaces, the Optuna study, and the finals."""
