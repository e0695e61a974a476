"""Sample responses as an RL trainer does, then get the same log-probabilities from one teacher-forced pass."""

import torch

from lockstep import Engine, SamplingParams, generate, load_model

MODEL, TEMPERATURE, NEW = "openai-community/gpt2", 0.7, 5
PAD = 50257  # One past the vocabulary. It never reaches the embedding.


def tempered_logprobs(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return (logits / TEMPERATURE).log_softmax(dim=2).gather(2, tokens[:, :, None])[:, :, 0]


# With padded tensors.
queries = torch.tensor([[PAD, PAD, 23073], [PAD, PAD, 234]])
model = load_model(MODEL)
model.setup_caches(len(queries), torch.float32, decoder_max_seq_len=queries.shape[1] + NEW)
rng = torch.Generator().manual_seed(0)
tokens, logits = generate(
    model, queries, max_generated_tokens=NEW, pad_id=PAD, temperature=TEMPERATURE, top_k=0.0, rng=rng
)
sampled = tempered_logprobs(logits, tokens[:, -NEW:])

model.reset_caches()
logits, hidden_states = model(tokens, padding_mask=tokens != PAD, output_hidden_states=True)
forced = tempered_logprobs(logits[:, -NEW - 1 : -1], tokens[:, -NEW:])
print("Tensors, the same bits:", torch.equal(sampled, forced))

# With an engine, which needs no padding.
with Engine.load(MODEL) as engine:
    params = SamplingParams(max_tokens=NEW, min_tokens=NEW, temperature=TEMPERATURE, logprobs_mode="tempered", seed=0)
    rollouts = engine.generate_batch([[23073], [234]], params, n=2)
    scores = engine.score_batch([(out.prompt_token_ids, out.token_ids) for out in rollouts], TEMPERATURE)
print("Engine, the same bits:", [out.logprobs for out in rollouts] == [score.logprobs for score in scores])
