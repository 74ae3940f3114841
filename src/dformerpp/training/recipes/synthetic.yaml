# Pretraining by segmenting rendered scenes: those of `dformerpp render`, or SceneNet RGB-D (Table 6).
# The paper gives no settings for this.
objective: segment
default_model: dformerpp-tiny
epochs: 20
batch_size: 16
lr: 1e-3
weight_decay: 0.05
size: 240x320
jitter: 0.2
coarse_loss: true
