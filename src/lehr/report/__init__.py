"""A study's results: summary.json, and the answers, tables, charts and dashboard that are drawn from it.

- `summarise` gathers the stages' results into a `Summary`, and has `lehr.analysis` judge them. Read it first.
  `summary_file` reads and writes that, and keeps the user's data out of the file. The rest only renders a summary.
- `answers` decides what a study asks, and writes the closing text. The words come from `rankings`, `scaling`,
  `mixtures` and `before_and_after`.
- `tables` defines the tables in the forms of `layout` and `latex`, and `charts` the figures from the parts in `vega`.
- `dashboard` puts all of these into one page, with the scripts in `dashboard_files/`.
- `points` reads the runs for `lehr fit` and `lehr predict`.
"""
