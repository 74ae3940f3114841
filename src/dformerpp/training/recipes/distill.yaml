# What `pretrain --objective distill` uses wherever a recipe is silent.
objective: distill
default_model: dformerpp-tiny
teacher: dinov2-small
optimizer: muon
lr: 4e-3
weight_decay: 0.05
drop_path: 0
scales: [1, 1.25, 1.5, 1.75]
jitter: 0.2
