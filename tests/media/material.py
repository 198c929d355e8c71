"""Made-up images, sounds and clips that a tiny model can tell apart."""

import wave

import numpy as np
from helpers import write_jsonl
from PIL import Image

from lehr.data.media.convert import video_file
from lehr.params.modalities import VideoSettings


def write_media(folder):
    """Two words, each with its own side of a picture, its own pitch and its own fade."""
    generator, rows = np.random.default_rng(0), {"pictures": [], "tones": [], "clips": []}
    for name in rows:
        (folder / name).mkdir()
    for number in range(32):
        word, sign = (("fox", 1), ("toad", -1))[number % 2]
        pixels = 128 + sign * np.linspace(-90, 90, 8) + generator.normal(0, 9, (8, 8))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"pictures/{number}.png")
        with wave.open(str(folder / f"tones/{number}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            pitch = (1.2 + sign * 0.9) * np.arange(1280)
            file.writeframes((9000 * np.sin(pitch) + generator.normal(0, 99, 1280)).astype(np.int16).tobytes())
        frames = sign * np.linspace(-0.7, 0.7, 3)[:, None] + generator.normal(0, 0.03, (3, 48))
        (folder / f"clips/{number}.gif").write_bytes(video_file(frames, VideoSettings(size=4, frames=3)))
        for name, suffix in zip(rows, ("png", "wav", "gif"), strict=True):
            rows[name].append({"file_name": f"{number}.{suffix}", "text": word})
    for name, metadata in rows.items():
        write_jsonl(folder / f"{name}/metadata.jsonl", metadata)
