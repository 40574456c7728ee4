"""Denoise a grey-scale image by labelling each pixel with one of 32 levels, and draw denoise.png."""

import numpy as np
from matplotlib.figure import Figure

import distbp

LEVELS, NOISE = 32, 4.0

rows, columns = np.mgrid[:96, :128]
clean = 4 + columns // 32
clean[(rows - 40) ** 2 + (columns - 40) ** 2 < 25**2] = 26
clean[55:85, 75:115] = 17
noisy = clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)

# Minus the log likelihood of each level. The cap lets true edges through at a fixed price.
costs = (noisy[..., None] - np.arange(LEVELS)) ** 2 / (2 * NOISE**2)
result = distbp.most_probable(distbp.grid_model(costs, distbp.TruncatedLinear(weight=0.4, cap=6)))

before, after = (np.sqrt(np.mean((image - clean) ** 2)) for image in (noisy, result.assignment))
print(f"energy {result.energy:.1f}, and no image has less than {result.lower_bound:.1f}")
print(f"root mean square error: {before:.2f} before, {after:.2f} after")
assert after < before / 4

figure = Figure(figsize=(10, 3), layout="constrained")
images = {"clean": clean, "noisy": noisy, "most probable": result.assignment}
for ax, (title, image) in zip(figure.subplots(1, 3), images.items(), strict=True):
    ax.imshow(image, cmap="gray", vmin=0, vmax=LEVELS - 1)
    ax.set(title=title, xticks=[], yticks=[])
figure.savefig("denoise.png")
