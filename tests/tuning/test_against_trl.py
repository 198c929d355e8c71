"""The losses of `grpo` and `distill`, and their gradients, against TRL's on the samples that TRL draws."""

import numpy as np
import pytest
import torch
from helpers import stories
from tuning_helpers import save_tokenizer, tiny_pretrained

from lehr.inference.generate import Sampler
from lehr.methods.distill import distillation_loss
from lehr.methods.grpo import advantages, policy_loss
from lehr.methods.on_policy import Weighted, weighted_batch
from lehr.model.hf import Pretrained

trl = pytest.importorskip("trl", reason="needs TRL")
PROMPTS, SAMPLES = 3, 4


def sampled_by(trainer_class, config_class, folder, kind, options, **arguments):
    """Return TRL's samples, as lists of ids, with its loss on them and its gradient."""
    from datasets import Dataset
    from transformers import PreTrainedTokenizerFast

    backend = save_tokenizer(folder).backend
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<|endoftext|>")
    rows = [{"prompt": text[: 9 + 5 * number]} for number, text in enumerate(stories(PROMPTS))]
    rows_a_step = PROMPTS * options.get("num_generations", 1)
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    options |= {"per_device_train_batch_size": rows_a_step, "max_completion_length": 12, "output_dir": folder}
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    trainer = trainer_class(tiny_pretrained(kind), args=config_class(**options), **data, **arguments)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(next(iter(trainer.get_train_dataloader())))
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()

    def unpadded(part):
        return [ids[mask > 0].tolist() for ids, mask in zip(inputs[f"{part}_ids"], inputs[f"{part}_mask"], strict=True)]

    return unpadded("prompt"), unpadded("completion"), loss.item(), gradient_of(trainer.model)


def gradient_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def assert_agrees(objective, kind, sequences, loss, gradient):
    model = Pretrained(tiny_pretrained(kind))
    total, _ = objective(model, weighted_batch([[sequence] for sequence in sequences]))
    mean = total / sum(sequence.loss.sum() for sequence in sequences)
    mean.backward()
    assert mean.item() == pytest.approx(loss, rel=1e-3, abs=1e-6)
    assert (gradient_of(model) - gradient).norm() < 1e-3 * gradient.norm()


@pytest.mark.parametrize(("kind", "temperature"), [("llama", 1.0), ("llama", 0.7), ("gemma2", 1.3)])
def test_the_policy_loss(tmp_path, kind, temperature):
    rewards = []

    def length(completions, **_):
        rewards.extend(float(len(text)) for text in completions)
        return rewards

    options = {"num_generations": SAMPLES, "temperature": temperature}
    prompts, replies, *theirs = sampled_by(
        trl.GRPOTrainer, trl.GRPOConfig, tmp_path, kind, options, reward_funcs=length
    )
    weights = np.concatenate([advantages(group) for group in np.reshape(rewards, (PROMPTS, SAMPLES))])
    sequences = [Weighted.after(*ids, weight=weight) for *ids, weight in zip(prompts, replies, weights, strict=True)]
    assert_agrees(lambda model, batch: policy_loss(model, batch, Sampler(temperature)), kind, sequences, *theirs)


@pytest.mark.parametrize(("kind", "temperature"), [("llama", 1.0), ("gemma2", 0.7)])
def test_the_distillation_loss(tmp_path, kind, temperature):
    classes, options = (trl.DistillationTrainer, trl.DistillationConfig), {"temperature": temperature}
    teacher = tiny_pretrained(kind, hidden_size=48)
    prompts, replies, *theirs = sampled_by(*classes, tmp_path, kind, options, teacher_model=teacher)
    ours = Pretrained(tiny_pretrained(kind, hidden_size=48)).requires_grad_(False)
    sequences = list(map(Weighted.after, prompts, replies))
    assert_agrees(lambda model, batch: distillation_loss(model, batch, ours, temperature), kind, sequences, *theirs)
