"""A small transformer that predicts the next byte."""

import torch
from torch import nn


class ByteTransformer(nn.Module):
    def __init__(self, context: int, width: int, num_layers: int, dropout: float) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.places = nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout, batch_first=True, norm_first=True)
            for _ in range(num_layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        length = text.shape[1]
        hidden = self.bytes(text) + self.places.weight[:length]
        future = nn.Transformer.generate_square_subsequent_mask(length, device=text.device)
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        return self.head(hidden)


def bits_per_byte(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    logits = model(windows[:, :-1])
    nats = nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
    return nats / torch.log(torch.tensor(2.0))
