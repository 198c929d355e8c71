"""From the bytes of an image, a recording or a video to its matrix, and back, with Pillow and PyAV."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.signal import ShortTimeFFT, get_window

from lehr.data.io.text_stream import BadRow
from lehr.errors import LehrError, missing_extra, nearest
from lehr.params.modalities import AudioSettings, ImageSettings, VideoSettings

try:
    import av
    from PIL import Image, ImageOps
except ImportError:
    raise missing_extra("media", "Reading images, audio or video") from None

# Only containers of media are opened. FFmpeg's playlist formats would follow the paths and URLs inside a file.
_CONTAINERS = "wav,w64,aiff,flac,mp3,ogg,aac,au,caf,nistsphere,asf,mov,matroska,avi,flv,mpeg,mpegts,gif"
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# The container and the codec for each suffix.
_AUDIO = {".wav": ("wav", "pcm_s16le"), ".flac": ("flac", "flac"), ".mp3": ("mp3", "mp3")}
_VIDEO = {".mp4": ("mp4", "h264"), ".mkv": ("matroska", "h264"), ".webm": ("webm", "vp8")}
SUFFIXES = {"audio": tuple(_AUDIO), "video": (*_VIDEO, ".gif", ".npy")}
# The factors of ten in power that are kept, below a clip's loudest band: 60 dB. That range is mapped onto -2 to 2.
_DECADES = 6


def decode(content: bytes, settings: ImageSettings | AudioSettings | VideoSettings) -> NDArray[Any]:
    """Return the matrix of an image, a clip of audio or a video, or raise BadRow with the reason to drop it."""
    try:
        if isinstance(settings, ImageSettings):
            return _image_patches(content, settings)
        if isinstance(settings, AudioSettings):
            return _log_mel(_audio_samples(content, settings), settings)
        if settings.encoder == "pca":
            return _video_frames(content, settings)
        return _ready_made_latents(content, settings)
    except Image.DecompressionBombError as error:
        raise BadRow(str(error), "oversized") from None
    except Image.UnidentifiedImageError:
        raise BadRow("not an image", "corrupt") from None
    except (av.FFmpegError, OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadRow(getattr(error, "strerror", None) or str(error), "corrupt") from None


def _check_pixels(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise BadRow(f"{width} × {height} pixels is past max_pixels, {limit:,}", "oversized")


def _square(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """Crop an image to its central square, and return that as [size, size, 3]. What is transparent turns white."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC))


def _image_patches(content: bytes, settings: ImageSettings) -> NDArray[np.uint8]:
    """Return [patches, patch × patch × 3], with the patches in reading order."""
    Image.init()
    formats = [name for name in _IMAGE_FORMATS if name in Image.OPEN]
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(io.BytesIO(content), formats=formats)
    _check_pixels(*image.size, settings.max_pixels)
    image.draft(None, (2 * settings.size, 2 * settings.size))  # A JPEG then decodes at a fraction of its size.
    pixels = _square(ImageOps.exif_transpose(image), settings.size)

    patch = settings.patch
    per_side = settings.size // patch
    patches = pixels.reshape(per_side, patch, per_side, patch, 3).swapaxes(1, 2)  # [down, across, patch, patch, 3]
    return patches.reshape(per_side * per_side, -1)


@contextmanager
def _opened(content: bytes, kind: str) -> Iterator[tuple[Any, Any]]:
    """Open a container, and give it with its first stream of a kind: `audio` or `video`."""
    with av.open(io.BytesIO(content), "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore") as file:
        streams = getattr(file.streams, kind)
        if not streams:
            raise BadRow(f"it holds no {kind}", "corrupt")
        yield file, streams[0]


def _audio_samples(content: bytes, settings: AudioSettings) -> NDArray[np.float32]:
    """Return a clip's samples at the settings' sample rate, with its channels averaged."""
    resampler = av.AudioResampler(format="fltp", rate=settings.sample_rate)
    chunks = []
    sample_count = 0
    with _opened(content, "audio") as (file, stream):
        for frame in file.decode(stream):
            for resampled in resampler.resample(frame):
                chunks.append(resampled.to_ndarray().mean(0))
                sample_count += resampled.samples
            if sample_count > settings.max_seconds * settings.sample_rate:
                raise BadRow(f"it is longer than max_seconds, {settings.max_seconds:g}", "oversized")
    for resampled in resampler.resample(None):  # None flushes the resampler.
        chunks.append(resampled.to_ndarray().mean(0))

    if chunks:
        samples = np.concatenate(chunks)
        if np.isfinite(samples).all():
            return samples
    raise BadRow("it holds no usable samples", "corrupt")


@cache
def _stft_and_mel_filters(sample_rate: int, mels: int) -> tuple[ShortTimeFFT, NDArray[np.float64]]:
    """Return a short-time Fourier transform with a 25 ms window every 10 ms, and the filters, [mels, frequencies].

    The filters are triangles at even intervals on the HTK mel scale.
    """
    window = get_window("hann", sample_rate // 40)
    hop = sample_rate // 100
    fft_size = 1 << len(window).bit_length()  # The next power of two above the window's length.
    fourier = ShortTimeFFT(window, hop, sample_rate, mfft=fft_size)
    highest_mel = np.log1p(sample_rate / 2 / 700)
    corner_hertz = 700 * np.expm1(np.linspace(0, highest_mel, mels + 2))
    filters = [np.interp(fourier.f, corner_hertz[band : band + 3], [0, 1, 0]) for band in range(mels)]
    return fourier, np.stack(filters)


def _log_mel(samples: NDArray[np.floating], settings: AudioSettings) -> NDArray[np.float16]:
    """Return a clip's frames as [rows, stack × mels]. The result does not depend on how loud the clip is."""
    fourier, filters = _stft_and_mel_filters(settings.sample_rate, settings.mels)
    samples_per_row = fourier.hop * settings.stack
    length = max(len(samples), fourier.m_num)  # At least one window.
    rows = math.ceil(length / samples_per_row)
    padded = np.pad(samples, (0, rows * samples_per_row - len(samples)))

    spectrum = fourier.stft(padded, p0=0, p1=rows * settings.stack)  # [frequencies, frames]
    power = filters @ np.abs(spectrum) ** 2  # [mels, frames]
    relative_power = power / max(power.max(), 1e-12)
    decades = np.log10(np.maximum(relative_power, 10.0**-_DECADES))
    return (decades.T.reshape(rows, -1) * 4 / _DECADES + 2).astype(np.float16)


def _video_frames(content: bytes, settings: VideoSettings) -> NDArray[np.uint8]:
    """Return [frames, size × size × 3], from the video's first `seconds`.

    Frames are picked by their time stamps, so the frame rate does not matter, nor whether it varies.
    """
    times: list[float] = []
    pictures = []
    with _opened(content, "video") as (file, stream):
        _check_pixels(stream.width, stream.height, settings.max_pixels)
        for frame in file.decode(stream):
            time = frame.time
            if time is None:
                time = len(times) / float(stream.guessed_rate or 25)
            times.append(time)
            pictures.append(_frame_pixels(frame, settings.size))
            if time - times[0] >= settings.seconds:
                break
    if not pictures:
        raise BadRow("it holds no frames", "corrupt")

    end_time = min(times[-1], times[0] + settings.seconds)
    wanted_times = np.linspace(times[0], end_time, settings.frames)
    on_screen = np.searchsorted(times, wanted_times + 1e-6, side="right") - 1
    return np.stack([pictures[index] for index in on_screen])


def _frame_pixels(frame: Any, size: int) -> NDArray[np.uint8]:
    """Return a video's frame upright, as a flat square. FFmpeg first shrinks it to about twice the size."""
    scale = min(1.0, 2 * size / min(frame.width, frame.height))
    image = frame.to_image(width=round(frame.width * scale), height=round(frame.height * scale))
    upright = image.rotate(frame.rotation, expand=True)
    return _square(upright, size).ravel()


def _ready_made_latents(content: bytes, settings: VideoSettings) -> NDArray[np.float32]:
    """Return [frames, latent], picked at even intervals from a .npy file."""
    if not content.startswith(b"\x93NUMPY"):
        raise BadRow("it is not a .npy file, which media.video.encoder: none asks for", "corrupt")
    latents = np.load(io.BytesIO(content), allow_pickle=False).astype(np.float32)
    has_frames = latents.ndim >= 2 and len(latents) > 0
    if not has_frames or latents[0].size != settings.latent or not np.isfinite(latents).all():
        raise BadRow(f"it is {list(latents.shape)}, not finite frames of {settings.latent} values", "corrupt")
    picks = np.linspace(0, len(latents) - 1, settings.frames).round().astype(int)
    return latents.reshape(len(latents), -1)[picks]


def modality_of(suffix: str) -> str:
    """Return the modality that a file with this suffix can hold."""
    for modality, suffixes in SUFFIXES.items():
        if suffix.lower() in suffixes:
            return modality
    known_suffixes = (*SUFFIXES["audio"], *SUFFIXES["video"])
    raise LehrError(f"lehr cannot write '{suffix}' files. {nearest(suffix, known_suffixes)}")


def audio_file(rows: NDArray[Any], settings: AudioSettings, suffix: str = ".wav") -> bytes:
    """Return a sound file for rows of log-mel frames."""
    samples = _sound(rows, settings)
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = settings.sample_rate
    container, codec = _AUDIO[suffix.lower()]
    supported_rates = av.Codec(codec, "w").audio_rates or [settings.sample_rate]  # MP3 has only a few.
    nearest_rate = min(supported_rates, key=lambda rate: abs(rate - settings.sample_rate))
    return _encode_file([frame], container, codec, nearest_rate, layout="mono")


def _sound(rows: NDArray[np.floating], settings: AudioSettings, iterations: int = 32) -> NDArray[np.float32]:
    """Return samples whose log-mel frames are near `rows`. The phase is found as by Griffin and Lim (1984)."""
    fourier, filters = _stft_and_mel_filters(settings.sample_rate, settings.mels)
    frames = rows.astype(np.float64).reshape(-1, settings.mels).T  # [mels, frames]
    power = 10 ** ((frames - 2) * _DECADES / 4)
    # Each band's power is spread over the frequencies under its filter.
    filter_areas = filters.sum(1, keepdims=True).clip(1e-9)
    magnitude = np.sqrt(filters.T @ (power / filter_areas))  # [frequencies, frames]

    # scipy's transform also has frames that reach over the clip's two ends. Those stay silent.
    frame_count = magnitude.shape[1]
    length = max(frame_count * fourier.hop, fourier.m_num)
    magnitude = np.pad(magnitude, ((0, 0), (-fourier.p_min, fourier.p_max(length) - frame_count)))

    samples = np.random.default_rng(0).standard_normal(length)
    for _ in range(iterations):
        phase = np.angle(fourier.stft(samples))
        samples = fourier.istft(magnitude * np.exp(1j * phase), k1=length)
    peak = max(np.abs(samples).max(), 1e-9)
    return (0.9 * samples / peak).astype(np.float32)


def video_file(rows: NDArray[Any], settings: VideoSettings, suffix: str = ".gif") -> bytes:
    """Return a video file for decoded frames, whose values run from -1 to 1. With `.npy`, it holds the array itself."""
    buffer = io.BytesIO()
    suffix = suffix.lower()
    if suffix == ".npy":
        np.save(buffer, rows)
        return buffer.getvalue()
    if settings.encoder == "none":
        raise LehrError("This model predicts ready-made latents, which lehr cannot decode. Write them to a .npy file.")

    pixels = ((rows + 1) * 127.5).round().clip(0, 255).astype(np.uint8)
    pictures = [Image.fromarray(frame) for frame in pixels.reshape(-1, settings.size, settings.size, 3)]
    frame_rate = Fraction(settings.frames / settings.seconds)
    if suffix == ".gif":
        milliseconds = int(1000 / frame_rate)
        pictures[0].save(buffer, "GIF", save_all=True, append_images=pictures[1:], duration=milliseconds, loop=0)
        return buffer.getvalue()

    container, codec = _VIDEO[suffix]
    side = settings.size + settings.size % 2  # The codecs need an even size.
    frames = [av.VideoFrame.from_image(picture) for picture in pictures]
    return _encode_file(frames, container, codec, frame_rate.limit_denominator(1000), width=side, height=side)


def image_file(rows: NDArray[np.uint8], settings: ImageSettings) -> bytes:
    """Return a small PNG of what the model saw, from the rows of an image's patches."""
    patch = settings.patch
    per_side = settings.size // patch
    patches = rows.reshape(per_side, per_side, patch, patch, 3)  # [down, across, patch, patch, 3]
    pixels = patches.swapaxes(1, 2).reshape(settings.size, settings.size, 3)
    picture = Image.fromarray(pixels)
    picture.thumbnail((96, 96))
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def _encode_file(frames: list[Any], container: str, codec: str, rate: Any, **options: Any) -> bytes:
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container) as file:
        stream: Any = file.add_stream(codec, rate, **options)
        for frame in (*frames, None):  # None flushes the encoder.
            file.mux(stream.encode(frame))
    return buffer.getvalue()
