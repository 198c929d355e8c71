"""Loading a model's folder."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from lehr.disk import read_json
from lehr.errors import LehrError, check_format
from lehr.model.base import LanguageModel
from lehr.model.transformer import FORMAT, Transformer
from lehr.params.model import Shape


def load_model(folder: Path) -> LanguageModel:
    """The model in a folder, on the CPU. A missing, extra or misshapen weight is an error."""
    config = read_json(folder / "config.json")
    check_format(config.get("format"), FORMAT, folder / "config.json")
    model = Transformer(Shape.model_validate(config["model"]), config["vocab_size"])
    try:
        model.load_state_dict(load_file(folder / "model.safetensors"))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise LehrError(f"{folder / 'model.safetensors'} does not fit its config.json: {error}") from None
    return model.eval()
