"""Colour a photograph's patches by the first three components of DINOv2's features.

The photograph is danielbuechele's (CC BY 2.0), and ships with scikit-learn.
Usage: python patches.py [folder for the picture]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image
from transformers import AutoModel

from anypca import PCA, plot

folder = Path(sys.argv[1] if sys.argv[1:] else "build/demo")
folder.mkdir(parents=True, exist_ok=True)
photo = load_sample_image("china.jpg")
rows, columns, patch = 48, 72, 14

# The model was trained on pixels standardised with ImageNet's statistics.
mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
pixels = ((torch.tensor(photo) / 255 - mean) / deviation).permute(2, 0, 1)[None]
size = rows * patch, columns * patch
pixels = torch.nn.functional.interpolate(pixels, size, mode="bicubic")

with torch.inference_mode():
    tokens = AutoModel.from_pretrained("facebook/dinov2-small")(
        pixels
    ).last_hidden_state
    features = tokens[0, 1:].reshape(rows, columns, -1)  # the first token is no patch
    colours = plot.to_rgb(PCA(3, feature_axis=-1).fit_transform(features))

figure, axes = plt.subplots(1, 2, figsize=(9, 3.05), layout="constrained")
for ax, image in zip(axes, (photo, colours), strict=True):
    ax.imshow(image)
    ax.set_axis_off()
figure.savefig(folder / "patches.png", dpi=90)
print(f"The picture is in {folder}")
