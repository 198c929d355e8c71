"""A law's advice as a run that can be written into params.yaml."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from lehr.analysis.recipe import SIZE
from lehr.analysis.scaling_fit import Fit
from lehr.analysis.shape_family import ShapeFamily
from lehr.params.model import Shape


class Adviser:
    """Turns the best size for a budget into a shape and a length, in the manner of a law's own runs."""

    def __init__(self, family: ShapeFamily, models: list[tuple[str, Any]]) -> None:
        """`models` has the name and the summary's entry of the model with each of the family's shapes."""
        self._family = family
        self._models = models

    @classmethod
    def of(cls, models: Mapping[str, Any], counted: str) -> "Adviser | None":
        """Learn from a law's models, by their entries in a summary. Plug-in layers cannot be resized, and give None."""
        shapes = []
        for model in models.values():
            settings = model["settings"]
            block = {key.removeprefix("model."): value for key, value in settings.items() if key.startswith("model.")}
            try:
                shape = Shape.model_validate(block)
            except ValidationError:
                return None
            if shape.mixer or shape.mlp or shape.non_embedding_parameters() != model["non_embedding_parameters"]:
                return None
            shapes.append(shape)
        tables = 1 if shape.tied_embeddings else 2
        vocab_size = (model["parameters"] - model["non_embedding_parameters"]) // (tables * shape.width)
        return cls(ShapeFamily(shapes, vocab_size, with_embeddings=counted == "all"), list(models.items()))

    def shape_name(self, size: float) -> str:
        """Name the shape of about a size, as `lehr sweep size=` takes it."""
        shape = self._family.shape_for(size)
        return f"{shape.layers}x{shape.width}x{shape.query_heads}"

    def run(self, fit: Fit, optimum: Mapping[str, Any]) -> dict[str, Any]:
        """Return the run that is nearest to one of a fit's optima, with its predicted loss."""
        family = self._family
        size = optimum["parameters"]["value"]
        shape = family.shape_for(size)
        flops_per_token = shape.flops_per_token(family.vocab_size)
        affordable = min(optimum["flops"] / flops_per_token, fit.most_tokens)
        name, nearest = self._models[family.shapes.index(family.closest_member(size))]
        settings = nearest["settings"]
        decay = settings["schedule.decay"]
        tokens = max(settings["batch_tokens"], int(float(f"{affordable:.3g}")))
        sizes = {key: value for key, value in shape.full().items() if f"model.{key}" in SIZE and value is not None}
        return {
            "like": nearest["parent"] if nearest["kind"] == "cooldown" else name,
            "decay": round(decay / settings["tokens"], 2) if isinstance(decay, int) else None,
            "model": sizes,
            "flops": float(tokens * flops_per_token),
            **fit.predict(family.size(shape), tokens),
        }
