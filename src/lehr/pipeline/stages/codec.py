"""Fit the audio quantiser or the video encoder."""

from typing import Any

from lehr.pipeline.context import Context

_VALUES = 16_000_000  # The size of the sample that a codec is fitted on.


def run(context: Context) -> dict[str, Any]:
    """Write the codec, unless no mixture needs it. `error` is the share of the variance that it loses."""
    settings = context.settings
    if settings.get("unused"):
        return {}
    import numpy as np

    from lehr.data.media.clips import Clips
    from lehr.data.media.codecs import Codec, FrameEncoder, Quantiser, save_codec, scaled

    sources = [Clips(context.need(role).folder) for role in context.spec.needs]
    width = sources[0].sample(1).shape[1]
    rows_per_source = _VALUES // width // len(sources)
    rows = np.concatenate([source.sample(rows_per_source) for source in sources])
    codec: Codec
    if "codes" in settings:  # Audio.
        codec = Quantiser.fit(rows, settings["codes"])
    elif settings["encoder"] == "pca":
        codec = FrameEncoder.fit(rows, settings["latent"])
    else:  # The source's files are latents already.
        codec = FrameEncoder.passing(rows)
    save_codec(codec, context.out, context.spec.name)
    reconstructed = codec.decode(codec.encode(rows))
    original = scaled(rows)
    squared_error = np.square(reconstructed - original).mean()
    variance = max(original.var(0).mean(), 1e-12)
    return {"rows": len(rows), "error": float(squared_error / variance)}
