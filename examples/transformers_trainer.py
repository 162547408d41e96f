"""The Transformers Trainer on a tiny GPT-2. Interrupt it, delete its output directory, and run it again."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import cloudckpt
from cloudckpt.integrations.transformers import CloudCheckpoint, resume


def make_dataset(size: int) -> list[dict[str, torch.Tensor]]:
    rows = (torch.randint(64, (size, 1)) + torch.arange(16)) % 64
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uri", default="runs/transformers")
    parser.add_argument("--output-dir", default="runs/transformers-output")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        options.output_dir,
        max_steps=options.steps,
        learning_rate=0.003,
        eval_strategy="steps",
        eval_steps=100,
        save_steps=100,
        save_total_limit=1,
        load_best_model_at_end=True,
    )
    with cloudckpt.Checkpointer(options.uri, keep_last=2) as ckpt:
        trainer = Trainer(
            GPT2LMHeadModel(config),
            arguments,
            train_dataset=make_dataset(512),
            eval_dataset=make_dataset(32),
            callbacks=[CloudCheckpoint(ckpt)],
        )
        with resume(trainer) as directory:
            trainer.train(resume_from_checkpoint=directory)
    print(f"Best loss: {trainer.evaluate()['eval_loss']:.4f}")


if __name__ == "__main__":
    main()
