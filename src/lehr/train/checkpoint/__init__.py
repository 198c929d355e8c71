"""Saving checkpoints, and resuming from them.

A run saves to `checkpoints/step-N-KEY/` in its folder. In a project that is `.work/FINGERPRINT/partial/` while the
model trains, and the result appears in `results/models/NAME/` when it is done. N is the step. KEY is a hash of all that
decided the training up to that step, so any run that took the same path can use the checkpoint.

- `checkpointer` saves, prunes and finds the checkpoint to resume from. The loop calls it, so read it first.
- `timeline` says which steps get a checkpoint, and under which name. `on_disk` reads and writes the files of one.
- `mirror` keeps the copy in `runtime.mirror`, which `remotes` reaches on the Hub or through fsspec.
"""
