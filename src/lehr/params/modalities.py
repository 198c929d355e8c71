"""Settings of images, audio and video. They hold for the whole project, so that one adapter serves every source."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from lehr.params.base import Count, KeyProblem, Name, Positive, Settings

MODALITIES = ("image", "audio", "video")


class ImageSettings(Settings):
    """The `media.image` block."""

    size: int = Field(64, gt=0, le=1024)
    """The side of an image, in pixels. An image is turned upright, scaled, and cropped to its centre."""
    patch: PositiveInt = 8
    """The side, in pixels, of the square that takes one position."""
    max_pixels: Count = 100_000_000
    """A larger image is dropped as oversized, before it is decoded."""

    @model_validator(mode="after")
    def _whole_patches(self) -> Self:
        if self.size % self.patch:
            raise KeyProblem("patch", f"must divide the size, {self.size}.")
        return self

    @property
    def positions(self) -> int:
        """The number of patches in an image."""
        return (self.size // self.patch) ** 2

    @property
    def features(self) -> int:
        """The number of values in a patch."""
        return 3 * self.patch**2


class AudioSettings(Settings):
    """The `media.audio` block."""

    sample_rate: int = Field(16_000, ge=4000, le=96_000)
    """Every clip is mixed to mono and resampled to this."""
    mels: int = Field(40, gt=0, le=128)
    """Bands of the log-mel spectrum, which has a frame every 10 ms."""
    stack: PositiveInt = 4
    """Frames that take one position."""
    max_seconds: Positive = 40.0
    """A longer clip is dropped as oversized: cutting it would leave its transcript wrong."""
    objectives: list[Literal["transcribe", "speak"]] = Field(["transcribe", "speak"], min_length=1)
    """Audio to text, text to audio, or both in turn."""
    codes: int = Field(256, ge=2, le=16_384)
    """Entries of the vector quantiser whose tokens `speak` predicts."""
    fit_on: list[Name] = []
    """The sources that the quantiser is fitted on. The default is every audio source."""

    @property
    def features(self) -> int:
        """The number of values at one position."""
        return self.mels * self.stack


class VideoSettings(Settings):
    """The `media.video` block."""

    size: int = Field(32, gt=0, le=128)
    """The side of a frame, in pixels."""
    frames: PositiveInt = 8
    """Frames per clip, evenly spaced in time."""
    seconds: Positive = 4.0
    """The window at the start of a clip that they span. A shorter clip is spanned whole."""
    latent: PositiveInt = 32
    """Values that stand for one frame."""
    encoder: Literal["pca", "none"] = "pca"
    """`pca` fits a linear encoder of frames. With `none`, the files are ready-made .npy latents, frames by latent."""
    max_pixels: Count = 36_000_000
    """A clip with larger frames is dropped as oversized."""
    fit_on: list[Name] = []
    """The sources that the encoder is fitted on. The default is every video source."""


class Media(Settings):
    """The `media` block."""

    image: ImageSettings = ImageSettings()
    """See `media.image`."""
    audio: AudioSettings = AudioSettings()
    """See `media.audio`."""
    video: VideoSettings = VideoSettings()
    """See `media.video`."""


class Modalities(Settings):
    """The modalities that a model has adapters for. It is not written by users."""

    image: ImageSettings | None = None
    audio: AudioSettings | None = None
    video: VideoSettings | None = None

    def tasks(self, modality: str | None = None) -> list[str]:
        """List the objectives of one modality, or of all. Each has an adapter of its name."""
        tasks: dict[str, list[str]] = {
            "image": ["caption"] if self.image else [],
            "audio": list(dict.fromkeys(self.audio.objectives)) if self.audio else [],
            "video": ["film"] if self.video else [],
        }
        if modality:
            return tasks[modality]
        return [task for name in MODALITIES for task in tasks[name]]
