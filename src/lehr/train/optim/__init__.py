"""Optimisers. An `Optimizer` is a list of rules, each of which updates a part of the model.

- `rules` has the interface of a rule, and AdamW. Read it first. `muon` and `ternary` are the larger rules.
- `optimizers` gives each parameter its rule, and steps the rules together. `fine_tuning` does so for a fine-tune.
- `average` keeps a moving average of the weights. `moments` converts a checkpoint's moments between 8 bits and fp32.
"""
