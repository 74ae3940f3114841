# The authors' fine-tuning on NYU Depth v2.
objective: segment
needs_init: true
epochs: 500
batch_size: 8
lr: 6e-5
weight_decay: 0.01
warmup: 0.02  # 10 epochs
decay_power: 0.9
clip: 0
size: own
crop: 480x640
scales: [0.5, 0.75, 1, 1.25, 1.5, 1.75]
flip: true
channel_order: bgr
depth_encoding: nyu-grey
precision: fp32
holdout: 0
keep: last
default_model: dformerpp-tiny
by_model:
  dformerpp-tiny: {drop_path: 0.2}
  dformerpp-small: {drop_path: 0.35}
  dformerpp-base: {drop_path: 0.4}
  dformer-large: {drop_path: 0.15}
