# What the dformerpp-dino models use wherever a recipe is silent.
batch_size: 4
optimizer: muon
encoder_lr: 0
weight_decay: 0.1
drop_path: 0.1
scales: [0.8, 1.2, 1.4]
sensor_noise: 0.6
coarse_loss: true
dice: 0.5
validations: 4
