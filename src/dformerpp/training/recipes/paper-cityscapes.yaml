# Cityscapes, with CMX's settings, as the paper says. It does not say how depth is encoded.
extends: paper-nyu
crop: 1024x1024
depth_encoding: standard
