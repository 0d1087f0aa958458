"""transformers' own loop with our sampler, one prompt at a time."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList

from mxfour.generation._sequences import Completion, Job, OnTokens, Sampling, Sequences


def run(model: Any, job: Job, sampling: Sampling, on_tokens: OnTokens) -> Completion:
    ids = torch.tensor([job.prompt], device=model.device)
    sequences, completion = Sequences(1, model.device), Completion()
    sequences.start([job], sampling)

    def draw(_ids: Tensor, scores: Tensor) -> Tensor:
        """Leaves the greedy loop no other choice."""
        sequences.draw(scores.float().contiguous())
        token = int(sequences.tokens)
        sampling.record(completion, token, float(sequences.log_probs))
        on_tokens([token])
        return torch.full_like(scores, -torch.inf).index_fill_(1, sequences.tokens.long(), 0)

    GenerationMixin.generate(
        model,
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=job.new_tokens,
        do_sample=False,
        num_beams=1,
        eos_token_id=list(sampling.stop_tokens) or None,
        pad_token_id=0,
        logits_processor=LogitsProcessorList([draw]),
    )
    return completion
