"""Images, audio and video for lehr's own model.

`adapters` holds `Multimodal`, a transformer with an adapter for each task, and the layout of each task's sequence.
`lehr.data.media` decodes the files, `lehr.train.loaders.media_feed` batches them for training, and
`lehr.inference.media_model` generates with the trained model.
"""
