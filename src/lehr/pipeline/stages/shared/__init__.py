"""What several stage kinds use.

- `inputs` opens what a stage reads: outside files, shards and validation sets.
- `train_stage` runs the training loop for `pretrain`. `media_training` adds images, audio and video.
- `tuning_stage` is all that `sft` and `dpo` have in common.
- `contamination` keeps held-out text out of a mixture, and `training_data` finds what an evaluation's model has seen.
"""
