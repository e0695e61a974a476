"""Teach a model to answer briefly by GRPO. TRL trains, and Lockstep samples. It needs `pip install trl`."""

import random

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from lockstep import Engine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the sea", "a violin", "winter", "bread", "the moon", "a library", "rain", "a bicycle"]


def brevity(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-float(len(ids)) for ids in completion_ids]


def rollout(engine: Engine, prompts: list, trainer: GRPOTrainer) -> dict[str, list]:
    """One sample for each prompt, which is a string or messages. TRL has repeated each `num_generations` times."""
    engine.update_weights(trainer.model)  # TRL leaves this to us. A LoRA is merged on the way.
    params = [
        SamplingParams(
            max_tokens=trainer.args.max_completion_length,
            temperature=trainer.args.temperature,
            logprobs_mode="tempered",  # The trainer divides its logits by the temperature too.
            stop_token_ids=trainer.eos_token_ids,
            # With one seed for all, a group's samples would be equal. TRL seeds `random` differently on each rank.
            seed=random.getrandbits(63),
        )
        for _ in prompts
    ]
    outs = engine.generate_batch(prompts, params)
    if errors := [out.error for out in outs if out.error]:
        raise errors[0]
    return {
        "prompt_ids": [out.prompt_token_ids for out in outs],
        "completion_ids": [out.token_ids for out in outs],
        "logprobs": [out.logprobs for out in outs],
    }


def train(model: str = MODEL, steps: int = 10, output_dir: str = "grpo") -> GRPOTrainer:
    prompts = [[{"role": "user", "content": f"Describe {topic} in one sentence."}] for topic in TOPICS]
    config = GRPOConfig(
        output_dir,
        max_steps=steps,
        learning_rate=1e-5,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=40,
        temperature=0.8,
        bf16=False,  # In float32, the trainer and the engine agree on every log-probability.
        logging_steps=1,
        save_strategy="no",  # Call `save_model` on the trainer to keep the result.
    )
    # A checkpoint's own bf16 would round the optimiser's small steps away.
    with Engine.load(model, weights="fp32", max_seq_len=128) as engine:
        trainer = GRPOTrainer(
            model,
            reward_funcs=brevity,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            rollout_func=lambda prompts, trainer: rollout(engine, prompts, trainer),
        )
        trainer.train()
    return trainer


if __name__ == "__main__":
    train()
