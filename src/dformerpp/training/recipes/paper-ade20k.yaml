# ADE20K with estimated depth (Table 11), which is also the further stage of Table 12.
# The paper gives only the crop. The rest is the usual schedule for this benchmark.
extends: paper-nyu
steps: 160000
batch_size: 16
warmup: 0.01
size: 512x2048
crop: 512x512
depth_encoding: linear-grey
