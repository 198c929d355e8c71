"""Blocks, mixers, the loss and generation."""
