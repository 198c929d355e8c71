# Synthetic examples, replay, rewards and distillation. This file stays as it is: every later release must plan it.
sources:
  notes: {path: data/notes.jsonl}
pretrained:
  base: {from: ./download}
phases:
  read: {from: base, epochs: 1, replay: 0.1}
synthetic:
  questions:
    source: notes
    teacher: "http://127.0.0.1:11434/v1"
    model: small
    quantize: nf4
    key_variable: TEACHER_KEY
    pairs: data/edited.jsonl
    test: data/edited-test.jsonl
    rounds: 3
    temperature: 0.9
    limit: 10
    parallel: 2
    seed: 1
sft:
  knows: {from: base, pairs: "synthetic://questions", replay: 0.3}
evals:
  facts:
    {task: generate, path: "synthetic://questions", prompt: "{question}", passage: "{passage}", chat: true,
     match: exact, reasoning: true}
grpo:
  solver:
    {from: knows, prompts: data/pairs.jsonl, answer: "{completion}", reward: {answer: 2}, samples: 4, max_tokens: 8,
     temperature: 0.8, top_p: 0.9, reasoning: true, match: contains, stop: ["."], pattern: "\\w+", ignore: ","}
distill:
  small: {from: knows, teacher: base, prompts: data/pairs.jsonl, quantize_teacher: nf4}
exports:
  knows: {from: knows, temperature: 0.3}
