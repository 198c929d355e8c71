"""What each `lehr` command does. `lehr.cli` parses the arguments and calls these modules.

- `show_plan`: `lehr plan`. It shows how a command uses the pipeline, so read it first.
- `size`: `lehr size`. It and the plan take their times from `stage_time`, `machine_speed` and `speed_probe`.
- `status` and `preview`: `lehr status`, and `lehr dashboard` and `lehr generate` on a model that has not finished.
- `from_python`: `lehr.build`, `lehr.score` and `lehr.results`.
- `init`: `lehr init`, with `--update`.
- `smoke`: `lehr smoke`, which runs the project's settings at a tiny size.
- `sweep`: `lehr sweep`, which writes its runs into params.yaml with `params_edit`.
- `predict`: `lehr fit` and `lehr predict`.
- `cleanup`: `lehr discard` and `lehr gc`.
- `examples`, `settings_reference` and `gpu_check/`: `lehr examples`, `lehr schema` and `lehr gpu-check`.
"""
