"""A transformer with adapters for images, audio and video.

| task       | the sequence                        | the loss                        |
| caption    | patches, boundary, text             | cross-entropy of the text       |
| transcribe | log-mel rows, boundary, text        | cross-entropy of the text       |
| speak      | boundary, text, mark, codes         | cross-entropy of codes and mark |
| film       | boundary, text, a query each frame  | squared error of the latents    |

`lehr.data.media` decodes the files, and `lehr.inference` generates with the trained model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lehr.disk import read_json, write_json
from lehr.errors import LehrError
from lehr.model.cache import Cache
from lehr.model.language_model import Batch
from lehr.model.loss import IGNORE, summed_loss
from lehr.model.transformer import Transformer
from lehr.params.modalities import MODALITIES, Modalities
from lehr.params.model import Shape

MODALITY = {"caption": "image", "transcribe": "audio", "speak": "audio", "film": "video"}


@dataclass(frozen=True, kw_only=True)
class MediaBatch(Batch):
    """Examples of one task. At a slot, `inputs` holds the adapter's own index: a patch's place, a code or a frame."""

    task: str
    slots: Tensor
    """The flat indices of the positions that the adapter fills."""
    features: Tensor
    """A row for each slot: what is read or, for `film`, the latents to predict. Empty for `speak`."""
    scale: float = 1.0
    """What each target counts for in the loss."""


class Adapter(nn.Module):
    """One task's way into the residual stream and, if it predicts anything but text, out of it.

    It may `project` rows of features, `embed` indices, or add both. A part whose size is 0 is left out.
    """

    def __init__(self, model: Transformer, features: int = 0, indices: int = 0, outputs: int = 0) -> None:
        super().__init__()
        factory = model.parts
        width = model.shape.width
        self.project = factory.projection(features, width) if features else None
        self.embed = factory.embedding(indices, width) if indices else None
        self.head = factory.projection(width, outputs, zero=True) if outputs else None

    def forward(self, indices: Tensor, features: Tensor) -> Tensor:
        """Return the embeddings of some slots."""
        terms = []
        if self.project is not None:
            terms.append(self.project(features).float())
        if self.embed is not None:
            terms.append(self.embed(indices).float())
        return torch.stack(terms).sum(0)


class Multimodal(Transformer):
    """A transformer with an adapter for each task of its modalities.

    An adapter is named by modality and task, as in `audio.speak`, so that `freeze` can name either.
    """

    def __init__(self, shape: Shape, vocab_size: int, modalities: Modalities) -> None:
        super().__init__(shape, vocab_size)
        self.modalities = modalities
        image, audio, video = modalities.image, modalities.audio, modalities.video
        adapters: dict[str, Adapter] = {}
        if image:
            adapters["caption"] = Adapter(self, features=image.features, indices=image.positions)
        if audio:
            codes = audio.codes + 1  # The last code marks the start and the end of speech.
            adapters["transcribe"] = Adapter(self, features=audio.features)
            adapters["speak"] = Adapter(self, indices=codes, outputs=codes)
        if video:
            adapters["film"] = Adapter(self, indices=video.frames, outputs=video.latent)
        for modality in MODALITIES:
            tasks = modalities.tasks(modality)
            if tasks:
                self.add_module(modality, nn.ModuleDict({task: adapters[task] for task in tasks}))
        self.profile = self.measure()

    @classmethod
    def grown(cls, model: Transformer, modalities: Modalities) -> tuple["Multimodal", list[str]]:
        """Return a copy of a model that also has the adapters that it lacked, and the names of those."""
        grown = cls(model.shape, model.vocab_size, modalities)
        grown.extend_context(model.training_length)
        old_tasks = model.modalities.tasks() if isinstance(model, Multimodal) else []
        added = [f"{MODALITY[task]}.{task}" for task in modalities.tasks() if task not in old_tasks]
        fresh = {key: value for key, value in grown.state_dict().items() if key.startswith(tuple(added))}
        try:
            grown.load_state_dict(model.state_dict() | fresh)
        except RuntimeError as error:
            raise LehrError(f"The model's adapters do not fit the `media` settings: {error}") from None
        return grown, added

    def adapter(self, task: str) -> Any:
        """Return a task's adapter."""
        return self.get_submodule(f"{MODALITY[task]}.{task}")

    def states(self, batch: MediaBatch, cache: Cache | None = None) -> Tensor:
        """Return the last hidden states, a row for each position of the batch."""
        ids = batch.inputs.flatten()
        # A slot's index is no token, so token 0 stands in until the adapter's embedding replaces it.
        stream = self.embed(ids.index_fill(0, batch.slots, 0))
        media = self.adapter(batch.task)(ids[batch.slots], batch.features)
        stream = stream.index_copy(0, batch.slots, media)
        return self.transform(stream.view(*batch.inputs.shape, -1), cache=cache).flatten(0, 1)

    def predictions(self, batch: MediaBatch) -> Tensor:
        """Return each target's logits or, for `film`, its latents."""
        states = self.states(batch)[batch.labelled]
        return (states @ self._head(batch.task).T).float()

    def forward(self, batch: Batch, per_token: bool = False) -> Tensor:
        """Return the summed loss of text or of a task."""
        if not isinstance(batch, MediaBatch):
            loss = super().forward(batch, per_token)
        elif batch.task == "film":
            loss = batch.scale * (self.predictions(batch) - batch.features).square().mean(1).sum()
        else:
            states = self.states(batch)[batch.labelled]
            targets = batch.targets.flatten()[batch.labelled]
            loss = batch.scale * summed_loss(states, self._head(batch.task), targets)
        if torch.is_grad_enabled():
            loss = loss + self._zero_from_every_adapter()
        return loss

    def _zero_from_every_adapter(self) -> Tensor | int:
        """Return a zero that gives every adapter a gradient.

        All ranks must reduce the same gradients, whichever modalities their shares of the batch hold.
        """
        first_values = []
        for task in self.modalities.tasks():
            for parameter in self.adapter(task).parameters():
                if parameter.requires_grad:
                    first_values.append(parameter.flatten()[0])
        return 0 * sum(first_values)

    def role(self, name: str, parameter: Tensor) -> str:
        """Give an adapter's head the learning rate of the text's."""
        return "head" if name.endswith(".head.weight") else super().role(name, parameter)

    def save(self, folder: Path) -> None:
        """Write the model, with its modalities in config.json, where their key is `senses`."""
        super().save(folder)
        write_json(folder / "config.json", read_json(folder / "config.json") | {"senses": self.modalities.full()})

    def _head(self, task: str) -> Tensor:
        head = self.adapter(task).head
        return self.head_weight() if head is None else head.weight


@dataclass(frozen=True)
class MediaMarkers:
    """The ids that start and end the parts of a sequence."""

    boundary: int
    stop: int
    speech: int
    """The code before and after audio."""


def collate(
    task: str, examples: Sequence[tuple[Any, Sequence[int]]], marks: MediaMarkers, scale: float = 1.0
) -> MediaBatch:
    """Build a batch from examples, each of which is its media and its text's ids.

    The media is rows of features, or for `speak` codes, or for `film` latents.
    """
    inputs, targets = [], []
    spans = []  # Each row's slots.
    for media, text in examples:
        count = len(media)
        if task == "speak":
            inputs.append([marks.boundary, *text, marks.speech, *media])
            targets.append([IGNORE] * (1 + len(text)) + [*media, marks.speech])
            spans.append(range(1 + len(text), len(inputs[-1])))
        elif task == "film":
            inputs.append([marks.boundary, *text, *range(count)])
            targets.append([IGNORE] * (1 + len(text)) + [0] * count)
            spans.append(range(1 + len(text), len(inputs[-1])))
        else:
            inputs.append([*range(count), marks.boundary, *text])
            targets.append([IGNORE] * count + [*text, marks.stop])
            spans.append(range(count))
    plain = Batch.padded(inputs, targets)
    length = plain.inputs.shape[1]
    slots = torch.tensor([row * length + column for row, span in enumerate(spans) for column in span])
    if task == "speak":  # Its codes are all in `inputs`.
        features = torch.empty(0)
    else:
        features = torch.cat([torch.as_tensor(media, dtype=torch.float32) for media, _ in examples])
    return MediaBatch(
        plain.inputs, plain.targets, labelled=plain.labelled, task=task, slots=slots, features=features, scale=scale
    )
