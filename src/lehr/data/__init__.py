"""Readers, the split, tokenizers, shards and the stream. Nothing here imports torch."""
