"""The one training loop and its parts.

- `job` says what is to be trained. Read it first, and then `loop`, which takes a job to its last step.
- `step` takes one optimiser step, with the help of `precision`, `compiler` and `pass_graphs`.
- `loaders/` makes the batches, `optim/` updates the weights, and `checkpoint/` saves and resumes.
- `log` writes train.jsonl, and notices divergence and overfitting. `trackers` copies its rows.
- `ranks` has the processes that torchrun started. `ddp` and `fsdp` are the two ways in which they share a model, and
  `sharded` handles the tensors that FSDP has split.
- `counted_start` fits the embeddings and the head to the text before the first step.
"""
