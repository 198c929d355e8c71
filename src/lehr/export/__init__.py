"""Models in the formats that other tools load.

- hf.py puts a model into the names of transformers, and writes it, or its LoRA adapter for peft. Read it first.
- gguf_file.py writes a model for llama.cpp, by way of the same names. gguf_support.py says which models it can write,
  and modelfile.py adds what Ollama needs.
- card.py writes the README.md that goes with either.
- push.py uploads a finished export to the Hugging Face Hub.
"""
