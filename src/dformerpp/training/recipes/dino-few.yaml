# For up to 100 frames, which the trained parts would otherwise learn by heart.
extends: dino
drop_path: 0.5
token_dropout: 0.5
