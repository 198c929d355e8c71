# dvc.yaml loops over these sections, and any of them may be missing from params.yaml.
# A section with nothing after its colon makes DVC stop before lehr can explain. DVC's message quotes this file's name,
# so the name gives the cure.
sources: {}
tokenizers: {}
pretrained: {}
runs: {}
phases: {}
cooldowns: {}
sft: {}
dpo: {}
exports: {}
synthetic: {}
grpo: {}
distill: {}
