# yaml-language-server: $schema=workflow/params.schema.json
# A byte-level model without float weights, taught text, code, images, audio and video in five phases.
# It needs lehr's `media` extra, and runs faster on a GPU with the `triton` extra. StarCoder's data is gated, so accept
# its terms on the Hub and log in. `lehr smoke` checks the whole job first, at a tiny size.

runtime:
  devices: auto
  trackers: [tensorboard]          # Events go to logs/tensorboard/. This needs the `trackers` extra.

sources:                           # Each can be a local file or folder instead.
  text: {path: "hf://datasets/HuggingFaceFW/fineweb/sample/10BT/*.parquet", max_bytes: 20GB, validation: 5MB}
  code: {path: "hf://datasets/bigcode/starcoderdata/python/*.parquet", field: content, max_bytes: 1GB, validation: 2MB}
  images: {path: "hf://datasets/pixparse/cc12m-wds/cc12m-train-000*.tar", kind: image, validation: 0.01}
  speech: {path: "hf://datasets/openslr/librispeech_asr/clean/train.100/*.parquet", kind: audio, validation: 0.01}
  # WebVid is no longer distributed. This is a small stand-in: put a folder of your own clips, with metadata.csv, here.
  # Its main branch has no metadata.csv, and pull request 4 adds one.
  clips:
    path: "hf://datasets/Wild-Heart/Disney-VideoGeneration-Dataset@refs/pr/4"
    kind: video
    field: prompt
    validation: 0.1

media:
  image: {size: 128, patch: 16}
  audio: {sample_rate: 16000, mels: 80, stack: 4, codes: 1024}
  video: {size: 64, frames: 16, latent: 64}

tokenizers:
  bytes: {kind: bytes}

defaults:
  recipe: null                     # What is not written has its plain default.
  optimizer: {votes: scaled, backend: auto}   # `votes: sign` is the plain rule, with a threshold of 3.
  guards: {max_skipped: 0}         # A non-finite loss ends the run, before any update.
  batch_tokens: 16384              # 8 sequences.
  tokens: 819_200_000              # 50,000 steps.
  eval_every: 16_384_000           # The best checkpoint by these scores is kept, beside the latest and the final one.
  seed: 0

runs:
  text:
    mixture: {text: 1}
    model:
      weights: ternary
      group: 32
      layers: 12
      width: 768
      context: 2048
      pattern: A                   # N switches attention off.
      experts: 8                   # 0 switches the experts off.
      expert_passes: 4
      codebook: 1024               # 0 switches the bottleneck off.

# A weight is a share of the tokens. So each is how often a modality is drawn (0.3, 0.2, 0.1) times the size of its
# batch beside one of text (a half, a half, a quarter).
phases:
  code: {from: text, mixture: {text: 0.95, code: 0.05}, tokens: 16_384_000_000}   # 1M steps.
  sees: {from: code, mixture: {text: 1, images: 0.15}}
  hears: {from: sees, mixture: {text: 1, speech: 0.1}, freeze: [image]}
  films: {from: hears, mixture: {text: 1, clips: 0.025}, freeze: [image, audio]}

sft:
  tuned: {from: films, pairs: "hf://datasets/databricks/databricks-dolly-15k/*.jsonl", method: lora,
          prompt: "{instruction}\n{context}\n", completion: "{response}"}
