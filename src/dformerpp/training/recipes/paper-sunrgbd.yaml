# SUN RGB-D, as the authors fine-tune DFormer. They have released no settings for DFormer++.
extends: paper-nyu
epochs: 300
batch_size: 16
lr: 8e-5  # the paper says 6e-5
warmup: 0.033333  # 10 epochs
crop: 480x480
depth_encoding: sun-grey
by_model:
  dformer-large: {drop_path: 0.2}
