"""Grad-CAM of a pretrained vision transformer on raw photographs. It downloads 350 MB.

It needs keras-hub, and scikit-image for the photographs of `images.py`.
"""

import sys

import keras_hub
import matplotlib.pyplot as plt
import numpy as np
from skimage import data

import kgrad

classifier = keras_hub.models.ImageClassifier.from_preset("hf://google/vit-base-patch16-224")
# This checkpoint loads with no image converter. It was trained on pixels from -1 to 1.
classifier.preprocessor.image_converter = keras_hub.layers.ViTImageConverter(
    image_size=(224, 224), scale=1 / 127.5, offset=-1.0
)
photos = np.stack([data.chelsea()[:, 25:425], data.coffee()[40:340, 90:490]])
names = {number: keras_hub.utils.imagenet_id_to_name(number) for number in range(1000)}
print([names[number] for number in classifier.predict(photos, verbose=0).argmax(1)])

where = kgrad.grad_cam(classifier, photos)
figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
for row, ax in enumerate(axes):
    where.plot(row, ax=ax, class_names=names)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "pretrained_vit.png", dpi=80)
