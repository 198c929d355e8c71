"""What a training stage does differently for a model with adapters for images, audio or video."""

from collections.abc import Callable
from functools import partial

from lehr.console import say, warn
from lehr.data.media.clips import Clips
from lehr.data.media.media_codecs import codec_file
from lehr.data.tokenizer.text_tokenizer import Tokenizer
from lehr.disk import link
from lehr.errors import LehrError
from lehr.evaluate.media_scores import HeldOut
from lehr.inference.media_model import MediaModel
from lehr.model.language_model import LanguageModel
from lehr.model.multimodal.adapters import Multimodal
from lehr.model.transformer import Transformer
from lehr.params.training import TrainingConfig
from lehr.pipeline.context import Context
from lehr.train.loaders.media_feed import Examples

_MOST_OVERLONG = 0.05  # The share of a source that may be left out. Under `recipe: null`, any may.
_SCORED_IN_TRAINING = 256  # Examples of each source.


class MediaTraining:
    """A model with the media adapters that its training calls for, and the media sources of its mixture."""

    def __init__(self, context: Context, course: TrainingConfig, base: LanguageModel, tokenizer: Tokenizer) -> None:
        assert course.senses is not None
        assert isinstance(base, Transformer)
        self.context = context
        folders = {role: artefact.folder for role, artefact in context.gated.items()}
        self.model, self.added = Multimodal.grown(base, course.senses)
        if self.added and not course.branch:  # A cooldown's adapters are not new: its trunk's checkpoint fills them.
            say(f"{context.spec.name}: new adapters: {', '.join(self.added)}")
        self.codecs = {kind: folders[f"codec:{kind}"] for kind in ("audio", "video") if f"codec:{kind}" in folders}
        self.usable = MediaModel(self.model, tokenizer, self.codecs)
        self.clips = {name: Clips(folders[f"clips:{name}"]) for name in course.mixture if f"clips:{name}" in folders}
        self.sources: dict[str, Examples] = {}
        for name, clips in self.clips.items():
            tasks = course.senses.tasks(clips.modality)
            captions = folders[f"captions:{name}"]
            source = Examples(name, clips, captions, tasks, course.context, course.data_seed, course.shuffle_shards)
            self.sources[name] = source
            if course.recipe and source.overlong > _MOST_OVERLONG * (source.overlong + source.order.size):
                raise LehrError(
                    f"{context.spec.name}: {source.overlong} examples of {name} are too long for a context of "
                    f"{course.context}. Raise it to {source.longest}, or drop long clips in the `media` block."
                )
            if source.overlong:
                warn(f"{context.spec.name}: {source.overlong} examples of {name} are too long for the context.")

    def scorers(self) -> dict[str, Callable[[], float]]:
        """Return, for each source that holds examples out, a function that gives the loss on a fixed few of them."""
        scorers: dict[str, Callable[[], float]] = {}
        for name, clips in self.clips.items():
            held_out = HeldOut(clips, self.usable, _SCORED_IN_TRAINING)
            if held_out.split == "validation" and held_out.examples:
                scorers[name] = partial(held_out.loss, self.context.ranks)
        return scorers

    def publish(self) -> None:
        """Put the codecs beside the model."""
        for modality, folder in self.codecs.items():
            link(codec_file(folder, modality), codec_file(self.context.out, modality))

    def facts(self) -> dict[str, object]:
        """Return the facts about media for the stage's manifest."""
        overlong = {name: source.overlong for name, source in self.sources.items() if source.overlong}
        return {"added_adapters": self.added, "overlong": overlong}
