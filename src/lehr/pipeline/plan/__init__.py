"""The plan: from params.yaml to a spec for each stage. Nothing here runs a stage.

- `build` makes the plan. Read it first: it calls the others, in the order in which stages depend on each other.
- `draft` has the `Plan` that they all add to, and `ModelInfo`, which passes what is known of a model to later stages.
- `kept_defaults` plans the work that an earlier lehr began with the defaults that it had.
- `recipe_specs` fills in what a run or a phase leaves out.
- `plugin_settings` resolves the settings that name plug-ins, before any stage is added.
- `data_specs`, `media_specs`, `training_specs`, `tuning_specs`, `result_specs` and `export_specs` each check their
  sections of params.yaml and add those sections' stages.
- `workloads` describes a stage for the memory estimate, and picks an evaluation's threads and GPUs.

A spec's settings, needs and files are in its fingerprint, so a change to them here reruns existing projects' stages.
"""
