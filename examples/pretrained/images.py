"""Explain a pretrained ResNet-18 on photographs. It downloads the network (45 MB).

It needs keras-hub, and scikit-image for its photographs: the cat by Stefan van der Walt and the
cup by Rachel Michetti, both CC0.
"""

import sys

import keras_hub
import matplotlib.pyplot as plt
import numpy as np
from skimage import data

import kgrad

classifier = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k")
photos = np.stack([data.chelsea()[:, 25:425], data.coffee()[40:340, 90:490]])  # Raw, as uint8.
names = {number: keras_hub.utils.imagenet_id_to_name(number) for number in range(1000)}

where = kgrad.grad_cam(classifier, photos)
which_pixels = kgrad.smoothgrad(classifier, photos, seed=0)

figure, axes = plt.subplots(2, 2, figsize=(12, 6), width_ratios=(1, 1.9), layout="constrained")
for row, (left, right) in enumerate(axes):
    where.plot(row, ax=left, class_names=names)
    which_pixels.plot(row, ax=right, class_names=names)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "pretrained_images.png", dpi=80)
