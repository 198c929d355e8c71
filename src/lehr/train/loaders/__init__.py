"""Data loaders, which lehr calls feeds: they turn a step's number into that step's batches.

Start with `feed`, which has the `Feed` protocol that a training step calls, and the feeds for pretraining on text.
`media_feed` adds images, audio and video to those. `pairs_feed` pads and packs fine-tuning examples.
"""
