"""What several stage kinds use.

- `inputs` opens what a stage reads: outside files, shards and validation sets.
- `train_stage` runs the training loop for `pretrain`. `media_training` adds images, audio and video.
- `tuning_stage` is all that `sft` and `dpo` have in common.
- `contamination` searches training data for held-out text, for a gate and for an evaluation.
"""
