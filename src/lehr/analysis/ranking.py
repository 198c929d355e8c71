"""A study's ranking on its metric, as summary.json has it."""

from collections.abc import Mapping, Sequence
from typing import Any

from lehr.analysis.verdict import BEST, Cell, change, mean, rank


def ranking_of(groups: Sequence[Cell], parts: Sequence[str]) -> dict[str, Any]:
    """Return a summary's `ranking` and `best`. Recipes go by their means, since a best seed is partly luck."""
    standings = rank({cell[0].name: cell for cell in groups}, parts)
    ranking = [standing.record() for standing in standings]
    if not standings or standings[0].verdict != BEST:
        return {"ranking": ranking, "best": None}

    winner, *others = standings
    runner_up = next((standing for standing in others if standing.reason is None), None)
    compared = [standing for standing in others if standing.behind]
    if not runner_up and all(standing.behind and standing.behind["verdict"] == "worse" for standing in compared):
        runner_up = next(iter(compared), None)  # It cannot win, but would have lost anyway.
    by_score = sorted(winner.cell, key=lambda subject: mean([subject], parts, str(winner.measure)))
    best = {
        "model": by_score[0].name,
        "replicates": [subject.name for subject in by_score],
        "runner_up": runner_up.label if runner_up else None,
        "lead": change(runner_up.cell, winner.cell, parts) if runner_up else None,
        "unranked": list(reasons_not_ranked(ranking)),
    }
    return {"ranking": ranking, "best": best}


def reasons_not_ranked(ranking: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return, by name, why some of a ranking's models cannot win."""
    return {name: place["reason"] for place in ranking if place["reason"] for name in place["models"]}
