# Stanford 2D-3D-S. The size is the paper's; the length and the batch are CMX's.
extends: paper-nyu
epochs: 32
warmup: 0.03125  # 1 epoch
size: 480x480
crop: 480x480
depth_encoding: linear-grey
