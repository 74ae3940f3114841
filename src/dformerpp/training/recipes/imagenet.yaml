# The paper's RGB-D pretraining, and what `pretrain --objective classify` uses wherever a recipe is silent.
objective: classify
default_model: dformerpp-tiny
epochs: 300
batch_size: 1024
lr: 1e-3
weight_decay: 0.05
schedule: cosine
warmup: 0.016667  # 5 epochs
clip: 1
size: 224x224
rand_augment: 9
mixup: 0.8
cutmix: 1
erasing: 0.25
smoothing: 0.1
channel_order: rgb
depth_encoding: linear-grey
holdout: 0.04
validations: 300
seed: 42
by_model:
  dformer-base: {drop_path: 0.15}
  dformer-large: {drop_path: 0.2}
  dformerpp-small: {drop_path: 0.15}
  dformerpp-base: {drop_path: 0.2}
