"""All that lehr knows of what earlier releases stored. The rest of the code knows today's format alone.

- `projects` brings a project's store, results/ and sources.lock up to date, before each plan. Start there.
- `stages` turns one stored spec into today's, and with `misread_examples`, tells whether its result is wrong.
- `summaries` brings an older summary.json up to date as it is read, and `older_values` what a hash covers.
- `workflow_files` knows the Snakefile, rules and dvc.yaml that earlier releases copied into projects.

Format 1 is that of commits ccac724 and 13d81cb. tests/stored has a project of each.
"""
