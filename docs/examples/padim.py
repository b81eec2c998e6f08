"""Find defects in aligned images with one Gaussian for each position, as PaDiM does.

Normal images are shifted, noisy copies of part of a photograph by danielbuechele. A defect
is a small square from a photograph by vultilion. Both are under CC BY 2.0, and ship with
scikit-learn.
"""

import torch
from sklearn.datasets import load_sample_image
from sklearn.metrics import roc_auc_score
from transformers import AutoModel

from anypca import PCA

TRAIN, TEST, SIZE, DEFECT, STRIDE = 200, 40, 224, 16, 8

torch.manual_seed(0)
torch.set_grad_enabled(False)
china, flower = (
    torch.tensor(load_sample_image(name)).permute(2, 0, 1) / 64 - 2
    for name in ("china.jpg", "flower.jpg")
)
corners = 100 + torch.randint(8, (TRAIN + TEST, 2))
images = torch.stack([china[:, y : y + SIZE, x : x + SIZE] for y, x in corners])
images += 0.1 * torch.randn(images.shape)
is_defect = torch.zeros(TEST, SIZE, SIZE, dtype=torch.bool)
for image, mask in zip(images[TRAIN:], is_defect, strict=True):
    y, x = STRIDE * torch.randint((SIZE - DEFECT) // STRIDE, (2,))
    mask[y : y + DEFECT, x : x + DEFECT] = True
    image[:, mask] = flower[:, 200 : 200 + DEFECT, 300 : 300 + DEFECT].flatten(1)

model, channels = (
    AutoModel.from_pretrained("microsoft/resnet-18"),
    torch.randperm(128)[:100],
)
outputs = (model(batch, output_hidden_states=True) for batch in images.split(20))
maps = torch.cat([output.hidden_states[2][:, channels] for output in outputs])
train, test = maps[:TRAIN], maps[TRAIN:]  # image, channel, 28, 28

padim = PCA(whiten=True, whiten_eps=0.01, stack_axis=(2, 3)).fit(train)
distances = padim.transform(test).square().sum(1)

pooled = PCA(whiten=True, whiten_eps=0.01, feature_axis=1).fit(train)
truth = is_defect[:, ::STRIDE, ::STRIDE].flatten()
each, one = (
    roc_auc_score(truth, scores.flatten())
    for scores in (distances, pooled.transform(test).square().sum(1))
)
print(
    f"AUROC for the position of a defect: {each:.3f} with {distances[0].numel()} fits,"
)
print(f"and {one:.3f} with one fit for all positions")
assert each > max(0.98, one)
