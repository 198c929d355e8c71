"""Saving checkpoints, and resuming from them.

A run saves to `checkpoints/step-N-KEY/` in its folder. In a project that is `.work/FINGERPRINT/partial/` while the
model trains, and the result appears in `results/models/NAME/` when it is done. N is the step. KEY is a hash of all that
decided the training up to that step, so any run that took the same path can use the checkpoint.

| file            | what it decides                                                                |
| checkpointer    | how all ranks save and restore together. The loop calls it: start reading here |
| timeline        | which steps get a checkpoint, and its folder's name                            |
| on_disk         | the files of one checkpoint. `Checkpoint.write` is what writes them            |
| log_parts       | how checkpoints share the log, so that a save writes only its new rows         |
| retention       | which checkpoints are kept, and which one a resume starts from                 |
| mirror          | the copy in `runtime.mirror`, from which another machine can resume            |
| mirrored_log    | the same sharing of the log, on a mirror                                       |
| mirror_backends | how a mirror is reached: on the Hub, or through fsspec                         |

A save:

1. `lehr.train.loop` reaches a step that its `Timeline` marks. Or the clock, a signal or a best score asks for a save.
2. `Checkpointer.save` collects the weights and the optimiser's state. Under FSDP, it joins the ranks' shards.
3. On rank 0, `Checkpoint.write` writes them and the log to a hidden folder, with checksums, and renames that folder.
4. `CheckpointFolder.prune` deletes what is no longer needed, and `Mirror.upload` copies the rest in the background.

A resume, which every run tries as it starts:

1. `Checkpointer.furthest` has rank 0 call `CheckpointFolder.furthest`, and tells the other ranks the step.
2. That tries the latest steps first. `CheckpointFolder.fetch` looks in this run's folder, in other runs' and in the
   mirror, and passes over any checkpoint in which `Checkpoint.damage` finds a fault.
3. `Checkpointer.restore` calls `Checkpoint.read`, which copies the saved values into every rank's live tensors.
4. The loop reads the checkpoint's log back. The data and the random seeds follow from the step, and need no state.
"""
