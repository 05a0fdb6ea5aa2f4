"""The models in the files under data/. Pickles name these classes, so they stay where they are."""

import torch


class GatedNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(8)), 1e-4

    def forward(self, x, gate):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight * gate.sigmoid()


class Mixer(torch.nn.Linear):
    def forward(self, x, factor):
        return super().forward(x) * factor, None


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mix = torch.nn.RMSNorm(8), Mixer(8, 8)
        self.second, self.mlp = torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)

    def forward(self, x, factor=2.0, **options):
        x = x + self.mix(self.first(x), factor=factor, **options)[0]
        return x + self.mlp(self.second(x))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gated = Layer(), GatedNorm()

    def forward(self, x):
        return self.gated(self.layer(x), x)
