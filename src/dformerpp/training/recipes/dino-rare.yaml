# For few frames of 20 classes or more, most of which those frames hardly show.
# With few classes, the same settings would spread the rarest over the background.
extends: dino-few
balance: 0.5
smoothing: 0.1
