"""The model and the data that the programs in this folder share."""

import hashlib
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

RANKS = 2
STEPS = 8
BATCH = 4  # For each rank.
LEARNING_RATE = 0.01
_TOKENS = 64
_LENGTH = 16


def build() -> Any:
    torch.manual_seed(0)
    shape = {"vocab_size": _TOKENS, "n_positions": _LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, bos_token_id=0, eos_token_id=0))


def optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), LEARNING_RATE)


def dataset() -> Any:
    """Sequences that count up from random starts."""
    starts = torch.randint(_TOKENS, [RANKS * STEPS * BATCH, 1], generator=torch.Generator().manual_seed(0))
    sequences = (starts + torch.arange(_LENGTH)) % _TOKENS
    return [{"input_ids": tokens, "labels": tokens} for tokens in sequences]


def summary(model: torch.nn.Module) -> str:
    """One line on a trained model, which `scripts/test-frameworks` reads. Fails if it has learnt nothing."""
    copy, samples = build(), torch.utils.data.default_collate(dataset())
    before = copy(**samples).loss.item()
    copy.load_state_dict(model.state_dict())
    after = copy(**samples).loss.item()
    if not after < 0.9 * before:
        raise RuntimeError(f"the loss only went from {before} to {after}")
    weights = torch.nn.utils.parameters_to_vector(copy.parameters()).detach().numpy()
    digest = hashlib.sha256(weights.tobytes()).hexdigest()[:12]
    return f"trained {weights.nbytes} bytes for {STEPS} steps: loss {after:.4f}, weights {digest}"
