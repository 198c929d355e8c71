"""Scores of images, audio and video. Each has a control with the pairs shuffled, to show that the input is used."""

import base64
import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from lehr.analysis.intervals import Array, uncertainty
from lehr.analysis.scores import Score
from lehr.data.hashing import permutation
from lehr.data.media.clips import Clips
from lehr.inference.media_model import MediaModel
from lehr.model.loss import IGNORE
from lehr.train.ranks import Ranks

_TOKENS_PER_BATCH = 4096
_SAMPLES = 2
_LOSS_NAMES = {"film": "mse", "speak": "nats_per_code"}  # The other tasks predict text, and have nats_per_token.

Example = tuple[NDArray[Any], list[int]]
"""The matrix of a piece of media, and its caption's ids."""


class MediaScorer:
    """The validation set of a media source, with the model that is scored on it, during training or afterwards.

    A source that holds nothing out is scored on its training examples.
    """

    def __init__(self, clips: Clips, model: MediaModel, most: int = 2000) -> None:
        self.model = model
        self.modality = clips.modality
        self.tasks = model.modalities.tasks(self.modality)
        self.split = "validation" if clips.parts["validation"] else "train"
        total = sum(len(clips.captions(part)) for part in clips.parts[self.split])
        self.sampled = total > most

        stride = math.ceil(total / most)
        chosen = list(islice(clips.examples(self.split), 0, None, stride))
        caption_ids = model.tokenizer.encode_all([caption for _, caption in chosen])
        examples = [(rows, ids) for (rows, _), ids in zip(chosen, caption_ids, strict=True)]
        self.examples: list[Example] = [example for example in examples if _length(example) <= model.model.context]
        self.overlong = len(examples) - len(self.examples)

    def loss(self, ranks: Ranks) -> float:
        """Return the loss per target, averaged over the tasks. This is the validation loss during training."""
        task_losses = []
        for task in self.tasks:
            losses, targets, _ = self._measure(task, self.examples, ranks)
            task_losses.append(losses.sum() / targets.sum())
        return float(np.mean(task_losses))

    def score(self, ranks: Ranks) -> Score | None:
        """Score every task, beside its control.

        `accuracy` is the share of captions that greedy decoding gets exactly right. `mse` is that of the latents.
        """
        if not self.examples:
            return None
        figures: dict[str, Any] = {
            "task": self.modality,
            "split": self.split,
            "items": len(self.examples),
            "sampled": self.sampled,
            "dropped": {"overlong": self.overlong} if self.overlong else {},
        }
        mismatched = self._mismatched_examples()
        accuracy_items = None
        for task in self.tasks:
            losses, targets, correct = self._measure(task, self.examples, ranks)
            control_losses, control_targets, control_correct = self._measure(task, mismatched, ranks)
            loss_name = _LOSS_NAMES.get(task, "nats_per_token")
            figures[loss_name] = float(losses.sum() / targets.sum())
            figures[f"{loss_name}_shuffled"] = float(control_losses.sum() / control_targets.sum())
            loss_items = np.stack([losses, targets])
            if task == "film":
                figures["chance"] = self._mse_of_mean_frame()
            elif task != "speak":
                figures["accuracy"] = float(correct.mean())
                figures["accuracy_shuffled"] = float(control_correct.mean())
                figures["chance"] = self._share_of_commonest_caption()
                accuracy_items = np.stack([correct, np.ones_like(correct)])

        # The main figure is the accuracy if a task has one, or else the last task's loss.
        items = loss_items if accuracy_items is None else accuracy_items
        figures |= uncertainty(*items)
        return Score(figures, items)

    def samples(self) -> list[dict[str, str]]:
        """Return a few outputs of each task, with their media as small data: URIs."""
        stride = max(1, len(self.examples) // _SAMPLES)
        samples = []
        for rows, ids in self.examples[::stride][:_SAMPLES]:
            caption = self.model.tokenizer.decode(ids)
            samples += [self._sample(task, rows, caption) for task in self.tasks]
        return samples

    def _sample(self, task: str, rows: NDArray[Any], caption: str) -> dict[str, str]:
        from lehr.data.media.convert import audio_file, image_file, video_file

        model = self.model
        modalities = model.modalities
        sample = {"prompt": f"[{task}: {caption}] ", "text": ""}
        if task in ("caption", "transcribe"):
            sample["text"] = model.tokenizer.decode(list(model.describe(task, rows)))
        if task == "caption" and modalities.image:
            sample["image"] = _data_uri("image/png", image_file(rows, modalities.image))
        elif task == "speak" and modalities.audio:
            two_seconds = 200 // modalities.audio.stack  # In rows. There are 100 frames a second.
            speech = model.speak(caption, two_seconds, temperature=0.8)
            sample["audio"] = _data_uri("audio/mpeg", audio_file(speech, modalities.audio, ".mp3"))
        elif task == "film" and modalities.video and modalities.video.encoder != "none":
            sample["image"] = _data_uri("image/gif", video_file(model.film(caption), modalities.video))
        return sample

    @torch.no_grad()
    def _measure(self, task: str, examples: Sequence[Example], ranks: Ranks) -> Array:
        """Return [3, examples]: each one's summed loss, its number of targets, and 1 if all were the likeliest."""
        sums = torch.zeros(3, len(examples), dtype=torch.float64)  # Until the end, the last row counts the misses.
        indices_here = ranks.share(range(len(examples)))
        longest = max(_length(example) for example in examples)
        batch_size = max(1, _TOKENS_PER_BATCH // longest)
        for start in range(0, len(indices_here), batch_size):
            indices = indices_here[start : start + batch_size]
            batch = self.model.batch(task, [examples[index] for index in indices])
            outputs = self.model.model.predictions(batch.to(ranks.device)).cpu()  # [targets, logits or latents]
            has_target = batch.targets != IGNORE  # [rows, length]
            row_of_target = has_target.nonzero()[:, 0]
            example_of_target = torch.tensor(indices)[row_of_target]
            if task == "film":
                losses = (outputs - batch.features).square().mean(1)
                misses = torch.ones(len(outputs))  # A latent is never exactly right.
            else:
                targets = batch.targets[has_target]
                losses = F.cross_entropy(outputs, targets, reduction="none")
                misses = outputs.argmax(1) != targets
            per_target = torch.stack([losses, torch.ones_like(losses), misses])  # [3, targets]
            sums.index_add_(1, example_of_target, per_target.double())
        ranks.total(sums)
        sums[2] = sums[2] == 0
        return sums.numpy()

    def _mismatched_examples(self) -> list[Example]:
        """Return the control. Each caption takes the next one's media along a random cycle, so none keeps its own."""
        cycle = permutation(len(self.examples), "control").tolist()
        mismatched = []
        for index, next_index in zip(cycle, cycle[1:] + cycle[:1], strict=True):
            _, caption_ids = self.examples[index]
            other_rows, _ = self.examples[next_index]
            mismatched.append((other_rows, caption_ids))
        return mismatched

    def _mse_of_mean_frame(self) -> float:
        """Latents are centred on the training frames, so the mean frame's latents are zero."""
        latents = [self.model.codecs["video"].encode(rows) for rows, _ in self.examples]
        return float(np.square(latents).mean())

    def _share_of_commonest_caption(self) -> float:
        caption_counts = Counter(tuple(ids) for _, ids in self.examples)
        return max(caption_counts.values()) / len(self.examples)


def _length(example: Example) -> int:
    """Return the positions that an example takes: its media, its caption and two markers."""
    rows, caption_ids = example
    return len(rows) + len(caption_ids) + 2


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
