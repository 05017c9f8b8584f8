"""Rewrites of a model, and their trace."""
