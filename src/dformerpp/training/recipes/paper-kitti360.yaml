# KITTI-360, colour and LiDAR, with CMNeXt's length and batch. The paper does not say how a scan is encoded.
extends: paper-nyu
epochs: 40
batch_size: 16
warmup: 0.25  # 10 epochs
crop: 376x1408
depth_encoding: standard
