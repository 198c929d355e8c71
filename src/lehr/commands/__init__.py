"""What each `lehr` command does. `lehr.cli` parses the arguments and calls these modules.

- `show_plan`: `lehr plan`. It is short, and shows how a command uses the pipeline, so read it first.
- `size`: `lehr size`, which chooses by the rules in `sizing`. It and the plan take their times from `timing/`.
- `status`, `preview` and `live_summary`: `lehr status`, and `lehr generate` and `lehr dashboard` on a run that is
  `unfinished`.
- `from_python`: `lehr.build`, `lehr.score` and `lehr.results`.
- `init`: `lehr init`, with `--update`.
- `smoke`: `lehr smoke`, which runs the settings that `shrink` has made tiny.
- `sweep`: `lehr sweep`, which writes its runs into params.yaml with `params_edit`.
- `predict`: `lehr fit` and `lehr predict`.
- `cleanup`: `lehr discard` and `lehr gc`.
- `examples`, `settings_reference` and `gpu_check/`: `lehr examples`, `lehr schema` and `lehr gpu-check`.
"""
