"""TEMPORARY: use `Method.score_file`."""

SCORE_FILE = "preferences.json"
