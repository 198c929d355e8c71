"""lehr takes text to a trained, fine-tuned, measured and exported language model."""

__version__ = "0.1.0"
