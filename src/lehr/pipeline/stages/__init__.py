"""The work of each kind of stage. A kind's module has `run(context)`, which fills `context.out` and returns its facts.

- Text goes through `source`, `tokenizer` and `shards`, and `audit` reports on a tokenizer.
- Images, audio and video go through `media`, which also has the kinds `captions` and `codec`.
- `gate` records which of that data a tokenizer or a model trains on.
- `pretrain` and `pretrained` make models, as `lehr.methods` do. `evaluate`, `export` and `report` use them.
- `shared/` has what several kinds use.

These modules join a spec to the packages that do the work. Each stage is a process of its own, so a slow import that
only some stages of a kind need stands inside a function.
"""
