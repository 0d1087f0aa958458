"""Trains a small network whose residual connections are hyper-connections.

python examples/hyper_connections.py
"""

import mxfour
import torch
from torch import Tensor, nn

HIDDEN, STREAMS, DEPTH = 64, 4, 3


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(2, HIDDEN), nn.Linear(HIDDEN, 1)
        self.gains = nn.Parameter(torch.ones(DEPTH, HIDDEN))
        self.sites = nn.ModuleList(mxfour.nn.HyperConnection(HIDDEN, STREAMS) for _ in range(DEPTH))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, HIDDEN))
            for _ in range(DEPTH)
        )

    def forward(self, points: Tensor) -> Tensor:
        site = self.sites[0](
            self.embed(points)[:, None].expand(-1, STREAMS, -1), norm=self.gains[0]
        )
        for depth in range(1, DEPTH):  # each call closes one site and opens the next
            site = self.sites[depth](site, self.blocks[depth - 1](site.row), norm=self.gains[depth])
        return self.head(site.expand(self.blocks[-1](site.row)).mean(1))[:, 0]


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = Network().to(device)
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
    for step in range(201):
        points = 4 * torch.rand(128, 2, device=device) - 2
        loss = (network(points) - points.prod(1).sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
