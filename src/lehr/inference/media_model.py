"""A multimodal model together with its tokenizer and codecs: from stored rows to examples, and generation."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from lehr.data.media.codecs import load_codec, scaled
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.errors import LehrError
from lehr.inference.generate import Sampler, seeded
from lehr.model.language_model import LanguageModel
from lehr.model.media import MODALITY, MediaBatch, MediaMarkers, Multimodal, collate


class MediaModel:
    """Joins a `Multimodal` model to what turns media and text into its batches, and its outputs back into media.

    Training and scoring call `batch`. `Speaker` calls `describe`, `speak` and `film`. Media comes as stored rows: an
    image's patches, a recording's log-mel frames or a video's frames.
    """

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, codecs: dict[str, Path] | None = None) -> None:
        """`codecs` names the folder of each modality's codec. The default is the tokenizer's folder."""
        if not isinstance(model, Multimodal):
            raise LehrError("This model was trained on text alone. Add a phase whose mixture has media.")
        self.model = model
        self.tokenizer = tokenizer
        self.modalities = model.modalities
        audio_codes = self.modalities.audio.codes if self.modalities.audio else 0
        self.markers = MediaMarkers(tokenizer.boundary, tokenizer.stop, audio_codes)
        folders = {"audio": tokenizer.folder, "video": tokenizer.folder} | (codecs or {})
        self.codecs: dict[str, Any] = {modality: load_codec(folder, modality) for modality, folder in folders.items()}

    def require(self, task: str) -> Any:
        """Return the settings of a task's modality. Raise if the model has not learnt the task."""
        tasks = self.modalities.tasks()
        if task not in tasks:
            raise LehrError(f"This model cannot {task} {MODALITY[task]}. It can: {', '.join(tasks)}.")
        return getattr(self.modalities, MODALITY[task])

    def batch(self, task: str, examples: Sequence[tuple[NDArray[Any], Sequence[int]]], scale: float = 1) -> MediaBatch:
        """Make a batch from pairs of stored rows and the token ids of their caption."""
        predicts_media = task in ("speak", "film")
        convert = self.codecs[MODALITY[task]].encode if predicts_media else scaled
        converted = [(convert(rows), text) for rows, text in examples]
        return collate(task, converted, self.markers, scale)

    @torch.no_grad()
    def describe(
        self, task: str, rows: NDArray[Any], start: Sequence[int] = (), max_tokens: int = 64, **sampling: Any
    ) -> Iterator[int]:
        """Yield the token ids of a caption or transcript that goes on from the ids in `start`."""
        self.require(task)
        model = self.model
        cache = model.new_cache()
        draw = self._drawing(**sampling)
        batch = self._prompt_batch(task, scaled(rows), start)
        room = model.context + 1 - batch.inputs.shape[1]  # The last token is written, and not read.

        logits = model.logits_of(model.states(batch, cache)[-1:])
        for _ in range(min(max_tokens, room)):
            token = draw(logits)
            if token == self.markers.stop:
                return
            yield token
            logits = model.decode(torch.tensor([[token]], device=logits.device), cache)

    @torch.no_grad()
    def speak(self, text: str, most: float = math.inf, **sampling: Any) -> NDArray[Any]:
        """Generate rows of log-mel frames for a text: at least one, and up to `most` or the end of the context."""
        self.require("speak")
        model = self.model
        cache = model.new_cache()
        draw = self._drawing(**sampling)
        adapter = model.adapter("speak")
        batch = self._prompt_batch("speak", [], self.tokenizer.encode(text))

        hidden = model.states(batch, cache)[-1]
        codes: list[int] = []
        while True:
            logits = adapter.head(hidden[None])
            if not codes:
                logits = logits[:, :-1]  # The last code ends the speech, so it may not come first.
            code = draw(logits)
            if code == self.markers.speech:
                break
            codes.append(code)
            embedded = adapter(batch.inputs.new_tensor([[code]]), batch.features)
            hidden = model.transform(embedded, cache=cache)[0, -1]
            if cache.lengths[0] > model.context or len(codes) >= most:
                break
        return self.codecs["audio"].decode(codes)

    @torch.no_grad()
    def film(self, text: str) -> NDArray[Any]:
        """Generate video for a text: frames with values from -1 to 1, or ready-made latents."""
        video = self.require("film")
        placeholder_latents = torch.zeros(video.frames, video.latent)
        batch = self._prompt_batch("film", placeholder_latents, self.tokenizer.encode(text))
        latents = self.model.predictions(batch)
        return self.codecs["video"].decode(latents.cpu().numpy())

    def _drawing(self, seed: int = 0, **sampling: Any) -> Callable[[torch.Tensor], int]:
        """Return a function that draws a token from one row of logits."""
        sampler = Sampler(**sampling)
        generator = seeded(seed, self.model.head_weight().device)
        return lambda logits: sampler(logits, [generator])[0][0]

    def _prompt_batch(self, task: str, media: Any, ids: Sequence[int]) -> MediaBatch:
        batch = collate(task, [(media, ids)], self.markers)
        length = batch.inputs.shape[1]
        if length > self.model.context:
            raise LehrError(f"This takes {length} positions, and the context is {self.model.context}.")
        return batch.to(self.model.head_weight().device)
