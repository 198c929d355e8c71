"""summary.json, the tables and the dashboard."""
