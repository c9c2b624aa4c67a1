"""A GPT that trains on random tokens."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.attend(hidden).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.project(attended.transpose(1, 2).flatten(2))
        return hidden + self.mix(hidden)


class Gpt(nn.Module):
    def __init__(
        self, width: int, num_layers: int, batch_size: int, context: int = 1024, num_tokens: int = 50304
    ) -> None:
        super().__init__()
        self.batch_shape = (batch_size, context + 1)
        self.tokens, self.places = nn.Embedding(num_tokens, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(num_layers)), nn.LayerNorm(width))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self) -> torch.Tensor:
        text = torch.randint(len(self.tokens.weight), self.batch_shape, device=self.tokens.weight.device)
        logits = self.blocks(self.tokens(text[:, :-1]) + self.places.weight) @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
