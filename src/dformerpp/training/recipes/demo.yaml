# A minute or two on two CPU cores, for the rendered scenes of `dformerpp demo`.
default_model: dformerpp-nano
steps: 600
batch_size: 8
lr: 2e-3
drop_path: 0
size: 96x128
scales: [1, 1.25]
validations: 3
