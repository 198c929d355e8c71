"""What a model predicts in place of audio and video: a quantiser's tokens, and an encoder's latents."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from lehr.data.media.clips import Clips

Matrix = NDArray[Any]
_FITTED_VALUES = 16_000_000  # The size of the sample that a codec is fitted on.


def scaled(rows: Matrix) -> NDArray[np.float32]:
    """Return stored rows as a model reads them: pixels go from bytes to the range of -1 to 1."""
    if rows.dtype == np.uint8:
        return rows.astype(np.float32) / 127.5 - 1
    return rows.astype(np.float32)


def codec_file(folder: Path, modality: str) -> Path:
    """Return where a codec lies, in its own artefact and in every model that predicts through it."""
    return folder / f"{modality}-codec.safetensors"


@dataclass(frozen=True)
class Quantiser:
    """The codec for audio: k-means over rows of log-mel frames. A model speaks by predicting the centres' numbers."""

    centres: Matrix
    """[codes, values in a row]"""

    @classmethod
    def fit(cls, rows: Matrix, codes: int) -> "Quantiser":
        """Run k-means. It starts from distinct rows, which are repeated if there are fewer than `codes`."""
        from scipy.cluster.vq import kmeans2

        points = scaled(rows)
        distinct_points = np.random.default_rng(0).permutation(np.unique(points, axis=0))
        first_centres = np.resize(distinct_points, (codes, rows.shape[1]))
        with warnings.catch_warnings(action="ignore"):  # A centre without rows stays where it is, which is fine.
            centres, _ = kmeans2(points, first_centres, iter=15, minit="matrix")
        return cls(centres)

    def encode(self, rows: Matrix) -> NDArray[np.int64]:
        """Return the number of each row's nearest centre."""
        # [rows, codes]: the squared distances, less the row's own squared length, which is the same for every centre.
        distances = np.square(self.centres).sum(1) - 2 * scaled(rows) @ self.centres.T
        return distances.argmin(1)

    def decode(self, codes: Matrix) -> Matrix:
        """Return the centre that each code stands for."""
        return self.centres[codes]


@dataclass(frozen=True)
class FrameEncoder:
    """The codec for video: the principal components of frames (PCA), which are the best linear autoencoder.

    A model films by predicting its latents. They have unit variance on average.
    """

    mean: Matrix
    """[values in a frame]"""
    components: Matrix
    """[latent, values in a frame]"""
    scale: Matrix
    """[1]: the latents' standard deviation before they are divided by it."""

    @classmethod
    def fit(cls, rows: Matrix, latent: int) -> "FrameEncoder":
        """Find the first `latent` principal components. Latents past the rank of the frames stay zero."""
        frames = scaled(rows)
        mean = frames.mean(0)
        _, singular_values, directions = np.linalg.svd(frames - mean, full_matrices=False)
        is_significant = singular_values > 1e-4 * singular_values[0]
        rank = min(latent, int(is_significant.sum()))
        components = np.zeros((latent, frames.shape[1]), np.float32)
        components[:rank] = directions[:rank]
        mean_variance = np.square(singular_values[:rank]).sum() / (len(frames) * latent)
        scale = max(float(np.sqrt(mean_variance)), 1e-6)
        return cls(mean, components, np.array([scale], np.float32))

    @classmethod
    def passing(cls, rows: Matrix) -> "FrameEncoder":
        """Return the encoder for ready-made latents, which only centres and scales them."""
        mean = rows.mean(0)
        identity = np.eye(rows.shape[1], dtype=np.float32)
        scale = max((rows - mean).std(), 1e-6)
        return cls(mean, identity, np.array([scale], np.float32))

    def encode(self, rows: Matrix) -> Matrix:
        """Return the latents of frames."""
        return (scaled(rows) - self.mean) @ self.components.T / self.scale

    def decode(self, latents: Matrix) -> Matrix:
        """Return the frames of latents, with values from -1 to 1."""
        return (latents * self.scale) @ self.components + self.mean


Codec = Quantiser | FrameEncoder


def write_codec(sources: Sequence[Clips], modality: str, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Fit a codec on a sample of some sources, and return its facts. `error` is the share of the variance it loses."""
    width = sources[0].sample(1).shape[1]
    rows = np.concatenate([source.sample(_FITTED_VALUES // width // len(sources)) for source in sources])
    codec: Codec
    if modality == "audio":
        codec = Quantiser.fit(rows, settings["codes"])
    elif settings["encoder"] == "pca":
        codec = FrameEncoder.fit(rows, settings["latent"])
    else:  # The source's files are latents already.
        codec = FrameEncoder.passing(rows)
    save_file({name: np.ascontiguousarray(array) for name, array in vars(codec).items()}, codec_file(folder, modality))
    original = scaled(rows)
    squared_error = np.square(codec.decode(codec.encode(rows)) - original).mean()
    return {"rows": len(rows), "error": float(squared_error / max(original.var(0).mean(), 1e-12))}


def load_codec(folder: Path, modality: str) -> Codec | None:
    """Return the codec of a modality, if the folder holds one."""
    file = codec_file(folder, modality)
    if not file.exists():
        return None
    arrays = load_file(file)
    return Quantiser(**arrays) if modality == "audio" else FrameEncoder(**arrays)
