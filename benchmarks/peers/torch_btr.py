"""BTR's network and update in plain PyTorch, on random frames. It prints its result as JSON.

    torch_btr.py THREADS STEPS

For each update it also chooses the actions of 8 envs. It has no game to play and no replay buffer, which hvd_rl's side
has.
"""

import copy
import json
import math
import sys
import time

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

BATCH, ENVS, ACTIONS, QUANTILES, FEATURES = 32, 8, 6, 8, 64 * 6 * 6
TEMPERATURE = 0.03


class Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        first, second = (spectral_norm(nn.Conv2d(width, width, 3, padding=1)) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images + super().forward(images)


class Noisy(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_spread = nn.Parameter(torch.full_like(self.weight, 0.5 / math.sqrt(inputs)))
        self.bias_spread = nn.Parameter(torch.full_like(self.bias, 0.5 / math.sqrt(inputs)))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(self.in_features + self.out_features)
        before, after = (noise.sign() * noise.abs().sqrt()).split([self.in_features, self.out_features])
        weight = self.weight + self.weight_spread * after.outer(before)
        return functional.linear(values, weight, self.bias + self.bias_spread * after)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.torso = nn.Sequential()
        for before, width in [(4, 32), (32, 64), (64, 64)]:
            self.torso.extend([nn.Conv2d(before, width, 3, padding=1), nn.MaxPool2d(3, 2, 1)])
            self.torso.extend([Block(width), Block(width)])
        self.torso.extend([nn.AdaptiveMaxPool2d(6), nn.ReLU(), nn.Flatten()])
        self.embedding = nn.Linear(64, FEATURES)
        self.value, self.advantage = (
            nn.Sequential(Noisy(FEATURES, 512), nn.ReLU(), Noisy(512, outputs)) for outputs in (1, ACTIONS)
        )

    def forward(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the quantiles, [batch, quantiles, actions], and their fractions."""
        fractions = torch.rand(len(frames), QUANTILES, 1)
        embedded = self.embedding(torch.cos(math.pi * fractions * torch.arange(64))).relu()
        features = self.torso(frames / 255)[:, None] * embedded
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True), fractions


def update() -> None:
    with torch.no_grad():
        online(frames[:ENVS])[0].mean(1).argmax(1)
        next_quantiles, _ = target(frames)
        log_policy = (next_quantiles.mean(1, keepdim=True) / TEMPERATURE).log_softmax(-1)
        next_values = (log_policy.exp() * (next_quantiles - TEMPERATURE * log_policy)).sum(-1)
    quantiles, fractions = online(frames)
    log_prob = (quantiles.detach().mean(1) / TEMPERATURE).log_softmax(-1)[range(BATCH), actions]
    targets = 0.9 * (TEMPERATURE * log_prob).clamp(-1, 0)[:, None] + 0.99 * next_values
    errors = targets[:, None] - quantiles[range(BATCH), :, actions][:, :, None]
    distances = functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    loss = ((fractions - (errors < 0).float()).abs() * distances).sum(1).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(online.parameters(), 10)
    optimizer.step()


threads, steps = map(int, sys.argv[1:])
torch.set_num_threads(threads)
online = Network()
target = copy.deepcopy(online).eval()
optimizer = torch.optim.Adam(online.parameters(), 1e-4, eps=1.95e-5)
frames = torch.randint(256, (BATCH, 4, 84, 84), dtype=torch.uint8)
actions = torch.randint(ACTIONS, (BATCH,))
for _ in range(2):
    update()
updates = steps // ENVS
began = time.perf_counter()
for _ in range(updates):
    update()
steady = [steps, updates, time.perf_counter() - began]
weights = sum(weight.numel() for weight in online.parameters())
print(json.dumps({"weights": weights, "batch": BATCH, "whole": steady[:2], "steady": steady}))
