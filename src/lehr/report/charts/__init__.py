"""Each chart's one definition, in Vega-Lite. The dashboard draws it in the browser, and `figure_files` as SVG and PDF.

- `vega` has what all charts share. Read it first.
- `law_charts`, `score_charts` and `curve_charts` define them.
"""
