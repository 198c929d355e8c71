"""Generating with a trained model.

Start with `speaker`: its `Speaker` is what `lehr.load` returns, and takes and gives text. It calls `generate`, which
has the decoding loop for text, and `media_model` for the tasks on images, audio and video. On an NVIDIA GPU,
`decoding_graph` takes the loop's steps.
"""
