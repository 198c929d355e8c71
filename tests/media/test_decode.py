"""Ordinary files give the matrix that a clean one gives."""

import io
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from lehr.data.io.text_stream import BadRow
from lehr.data.media.codecs import FrameEncoder, Quantiser, scaled
from lehr.data.media.convert import audio_file, decode, video_file
from lehr.params.modalities import AudioSettings, ImageSettings, VideoSettings

IMAGE, AUDIO, VIDEO = ImageSettings(size=16, patch=4), AudioSettings(), VideoSettings(size=8, frames=5, seconds=2)
GRADIENT = Image.fromarray(np.add.outer(np.arange(48) * 4, np.arange(48)).astype(np.uint8))


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def muxed(frames, container, codec, rate, **options):
    with av.open(buffer := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate, **options)
        for frame in (*frames, None):
            file.mux(stream.encode(frame))
    return buffer.getvalue()


def tone(hertz=1000, rate=16_000, seconds=0.6, container="wav", codec="pcm_s16le", channels=1, volume=0.5):
    samples = (volume * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)).astype(np.float32)
    layout = ["mono", "stereo"][channels - 1]
    frame = av.AudioFrame.from_ndarray(np.tile(samples, (channels, 1)), format="fltp", layout=layout)
    frame.sample_rate = rate
    return muxed([frame], container, codec, rate, layout=layout)


def fade(times):
    """A video whose brightness is 100 times the time."""
    frames = []
    for time in times:
        frames.append(av.VideoFrame.from_ndarray(np.full((16, 24, 3), round(100 * time), np.uint8), format="rgb24"))
        frames[-1].pts, frames[-1].time_base = round(time * 1000), Fraction(1, 1000)
    return muxed(frames, "matroska", "ffv1", 1000, width=24, height=16, pix_fmt="bgr0")


def test_patches_run_along_rows():
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    assert (decode(saved(Image.fromarray(pixels), "PNG"), IMAGE)[6] == pixels[4:8, 8:12].ravel()).all()


def test_colour_modes_and_rotation_make_no_difference():
    turned = Image.Exif()
    turned[0x0112] = 6
    forms = {
        "grey": saved(GRADIENT, "PNG"),
        "16-bit": saved(Image.fromarray(np.asarray(GRADIENT).astype(np.uint16) * 257), "PNG"),
        "palette": saved(GRADIENT.convert("P"), "GIF"),
        "cmyk": saved(GRADIENT.convert("CMYK"), "JPEG", quality=98),
        "alpha": saved(GRADIENT.convert("RGBA"), "WEBP", lossless=True),
        "exif": saved(GRADIENT.rotate(90), "JPEG", quality=98, exif=turned),
    }
    clean = decode(saved(GRADIENT.convert("RGB"), "PNG"), IMAGE).astype(int)
    assert {name: np.abs(decode(form, IMAGE) - clean).max() <= 3 for name, form in forms.items()} == dict.fromkeys(
        forms, True
    )
    assert (decode(saved(Image.new("RGBA", (9, 30)), "PNG"), IMAGE) == 255).all()


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"rate": 8000},
        {"rate": 44_100, "channels": 2},
        {"volume": 0.05},
        {"container": "flac", "codec": "flac"},
        {"container": "mp3", "codec": "mp3", "rate": 48_000},
    ],
    ids=str,
)
def test_a_tone_lands_in_its_mel_band(form):
    frames = decode(tone(**form), AUDIO).reshape(-1, AUDIO.mels)
    assert 60 <= len(frames) <= 68
    mel = 2595 * np.log10(1 + np.array([1000, 8000]) / 700)
    assert set(frames[8:52].argmax(1)) == {round(mel[0] / mel[1] * (AUDIO.mels + 1)) - 1}
    assert frames[8:52].max(1) == pytest.approx(2, abs=0.05)


def test_a_clip_shorter_than_a_window_gives_one_row():
    assert decode(tone(seconds=0.005), AUDIO).shape == (1, AUDIO.features)


def test_mp3_is_written_at_any_sample_rate():
    odd = AudioSettings(sample_rate=10_000)
    assert len(decode(audio_file(decode(tone(), odd), odd, ".mp3"), odd)) in range(15, 20)


def test_written_sound_has_the_pitch_of_its_frames():
    with wave.open(io.BytesIO(audio_file(decode(tone(700), AUDIO), AUDIO))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    assert len(samples) == 9600
    assert np.abs(np.fft.rfft(samples)).argmax() / 0.6 == pytest.approx(700, abs=60)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (np.arange(0, 2.5, 0.1), [0, 50, 100, 150, 200]),
        ([0, 0.01, 0.02, 0.03, 0.5, 1.0, 1.01, 1.5, 2.0, 2.4], [0, 50, 100, 150, 200]),
        ([0, 0.2, 0.4], [0, 0, 20, 20, 40]),
        ([0], [0] * 5),
    ],
    ids=["steady", "variable", "short", "still"],
)
def test_frames_are_picked_by_time(times, expected):
    assert decode(fade(times), VIDEO).mean(1) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".gif"])
def test_written_video_reads_back(suffix):
    frames = np.repeat(np.linspace(-0.8, 0.8, 5)[:, None], 8 * 8 * 3, 1)
    assert scaled(decode(video_file(frames, VIDEO, suffix), VIDEO)) == pytest.approx(frames, abs=0.08)


@pytest.mark.parametrize(
    ("content", "settings", "reason"),
    [
        (lambda: b"not a picture", IMAGE, "corrupt"),
        (lambda: saved(GRADIENT, "JPEG")[:400], IMAGE, "corrupt"),
        (lambda: saved(GRADIENT, "PNG"), ImageSettings(max_pixels=2000), "oversized"),
        (lambda: b"", AUDIO, "corrupt"),
        (lambda: b"ffconcat version 1.0\nfile other.wav\n", AUDIO, "corrupt"),
        (tone, AudioSettings(max_seconds=0.5), "oversized"),
        (tone, VIDEO, "corrupt"),
        (lambda: fade([0]), VideoSettings(max_pixels=100), "oversized"),
        (lambda: fade([0]), VideoSettings(encoder="none"), "corrupt"),
    ],
)
def test_an_unusable_file_says_why(content, settings, reason):
    with pytest.raises(BadRow) as error:
        decode(content(), settings)
    assert error.value.reason == reason


def test_ready_made_latents_are_taken_as_they_are():
    np.save(buffer := io.BytesIO(), latents := np.arange(9 * 6.0).reshape(9, 2, 3))
    rows = decode(buffer.getvalue(), VideoSettings(encoder="none", latent=6, frames=5))
    assert (rows == latents.reshape(9, 6)[::2]).all()
    codec = FrameEncoder.passing(rows)
    assert codec.decode(codec.encode(rows)) == pytest.approx(rows, abs=1e-4)


def test_the_codecs_lose_as_little_as_scikit_learns():
    from sklearn.cluster import KMeans
    from sklearn.datasets import load_digits
    from sklearn.decomposition import PCA

    rows = load_digits().data[:600].astype(np.float32)

    def lost(rebuilt):
        return np.square(rebuilt - rows).mean()

    encoder, peer = FrameEncoder.fit(rows, 8), PCA(8, svd_solver="full").fit(rows)
    assert lost(encoder.decode(encoder.encode(rows))) == pytest.approx(
        lost(peer.inverse_transform(peer.transform(rows))), rel=1e-3
    )
    assert np.square(encoder.encode(rows)).mean() == pytest.approx(1, rel=1e-3)
    quantiser = Quantiser.fit(rows, 16)
    best = KMeans(16, n_init=1, random_state=0).fit(rows).inertia_ / rows.size
    assert lost(quantiser.decode(quantiser.encode(rows))) < 1.1 * best
