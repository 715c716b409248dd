"""A block of layers that, with a few convolutions before it, gives every kernel some work."""

import math

import torch
from torch import nn
from torch.nn import functional


class HandWrittenGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


class HandWrittenNorm(nn.Module):
    def __init__(self, width, epsilon=1e-5):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.ones(width)), epsilon

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon)


class SequenceBlock(nn.Module):
    """Reads the pixels of some images as sequences, and returns images of the same shape."""

    def __init__(self, channels, dropout):
        super().__init__()
        self.norm, self.gelu, self.chance = HandWrittenNorm(channels), HandWrittenGelu(), dropout
        self.gru = nn.GRU(channels, channels, batch_first=True)

    def forward(self, images):
        tokens = self.norm(images.flatten(2).transpose(1, 2).contiguous())
        heads = tokens.view(tokens.size(0), tokens.size(1), 2, -1).transpose(1, 2)
        chance = self.chance if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=chance)
        states = self.gru(self.gelu(mixed.transpose(1, 2).flatten(2)))[0]
        return images + states.transpose(1, 2).reshape(images.shape)
