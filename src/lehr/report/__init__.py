"""A study's results: summary.json, and the answers, tables, charts and dashboard that are drawn from it.

- `summary` gathers the stages' results into summary.json. Read it first. It takes each model's ancestry from
  `lineage`, its training curve from `curves`, and the scaling laws from `laws`, whose advice `next_run` makes a run of.
  `private_text` keeps the user's data out of it.
- `study_answers` decides what a summary's study asks, and answers it. The words come from `answers`, `sweep_answer`
  and `before_and_after`, and each ranking's table from `standings`. `experiments` does the same for several summaries.
- `closing` writes the answers for a terminal, `tables` and `paper_tables` write tables in the forms of `layout`, and
  `charts` defines the figures. `dashboard` puts `page_data` and its scripts into one page.
- `points` reads the runs for `lehr fit` and `lehr predict`, and `named_summaries` the studies for `lehr dashboard`.
"""
