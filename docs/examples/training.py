"""Train one small network on handwritten digits with three kinds of normalisation.

The data is UCI's "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, CC BY 4.0), as scikit-learn ships it.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from anypca.torch import BatchWhitening

WIDTH, BATCH, EPOCHS, SEEDS = 32, 128, 12, 5
LAYERS = {
    "none": nn.Identity,
    "BatchNorm1d": lambda: nn.BatchNorm1d(WIDTH, affine=False),
    "BatchWhitening": lambda: BatchWhitening(WIDTH),
}

pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
TRAIN, TEST = slice(1280), slice(1280, None)


def train(layer, seed: int) -> list[float]:
    """Return the accuracy on unseen digits after each epoch."""
    torch.manual_seed(seed)
    network = nn.Sequential(
        *(nn.Linear(64, WIDTH), layer(), nn.ReLU()),
        *(nn.Linear(WIDTH, WIDTH), layer(), nn.ReLU()),
        nn.Linear(WIDTH, 10),
    )
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)
    history = []
    for _ in range(EPOCHS):
        network.train()
        for batch in torch.randperm(TRAIN.stop).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(
                network(pixels[batch]), digits[batch]
            ).backward()
            optimiser.step()
        with torch.no_grad():
            guesses = network.eval()(pixels[TEST]).argmax(1)
        history.append((guesses == digits[TEST]).float().mean().item())
    return history


print(f"Accuracy on unseen digits: mean and deviation over {SEEDS} seeds")
for name, layer in LAYERS.items():
    runs = torch.tensor([train(layer, seed) for seed in range(SEEDS)])
    cells = [
        f"epoch {epoch}: {runs[:, epoch - 1].mean():.1%} ± {runs[:, epoch - 1].std():.1%}"
        for epoch in (2, 6, EPOCHS)
    ]
    print(f"{name:15}", *cells, sep="   ")
