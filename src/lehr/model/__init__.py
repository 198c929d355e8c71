"""The models that lehr trains: its own transformer, and those of transformers.

- `language_model` is what training, scoring and generation ask of either. Read it first.
- `transformer` is lehr's own model. A block takes a mixer from `mixers/` or `plugin_layers`, and a feed-forward from
  `moe`. `bottleneck` may lie between two blocks, and `media` adds adapters for images, audio and video.
- `layers` decides whether a layer's weights are floats or, from `ternary/`, packed trits. `probe` carries the gradient
  of a part that has no float parameters to its optimiser rule.
- `hf` wraps a transformers model, which `hf_files` builds, and `four_bit` can hold its frozen projections.
  `load_model` reads a folder of either kind.
- `loss` is the head with the cross-entropy, and `lora` the low-rank adapters. Both serve either kind.
- `measure` reads any model's parameters, FLOPs and activations off its modules. `profiles` gives those of a model that
  is only planned, from a cache, and is the one module here that imports no torch.
- `kernels/` has faster forms of plain operations, and `devices` what else differs between a CPU and a GPU.
"""
