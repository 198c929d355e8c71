"""The schema of params.yaml, as pydantic classes. A field's docstring is its entry in docs/settings.md.

- `load` reads the file and words its errors. `root` is the class of the whole file: start reading there.
- `base` has the class that every block derives from, and kinds of value such as `1.5B` and `2GiB`.
- `data`, `modalities`, `training`, `results`, `export` and `runtime` have the top-level sections.
- `methods` is the table of fine-tuning methods, each of which has a section too.
- `model` and `optimizer` have the blocks inside a run, and `plugin_use` a setting that names a plug-in.
- `auto_recipe` and `scaled_recipe` have the rules that choose what a run or a phase leaves out.
"""
