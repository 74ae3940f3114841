# Pretraining on colour alone, which also feeds the depth stream (Tables 5 to 7).
extends: imagenet
inputs: rgb
