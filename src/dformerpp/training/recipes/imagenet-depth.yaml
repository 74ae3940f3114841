# Pretraining on depth alone, which also feeds the colour stream (Table 5).
extends: imagenet
inputs: depth
