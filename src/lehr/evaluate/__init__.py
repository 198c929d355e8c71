"""Scores, scaling fits and comparisons."""
