# The defaults that depend on the objective, the model or the data. The plain ones are those of `Settings`.
#
# A run takes the section `all`, then that of its objective, then the one that its model's record names.
# Each rule overrides those before it, and has:
#   when:    conditions that must all hold. defaults.py lists them.
#   frames:  [a, b]. The rule holds fully up to a training frames, and fades out by b, so that no setting jumps.
#   set:     settings, or
#   recipe:  the name of a recipe whose own lines give them.
#   length:  so many epochs, and at least so many samples.

all:
  - length: {epochs: 100, samples: 4000}
  - when: [from_weights]
    set: {lr: 1e-4}

segment:
  # On fewer frames, the best score is more likely luck than a better model than the last.
  - when: [many_validation_frames]
    set: {keep: best}
  # A mirrored frame would have no right label for such a class.
  - when: [one_sided_class]
    set: {flip: false}

classify:
  - set: {keep: best}

nano:
  - set: {size: 240x320}

dino:
  - recipe: dino
  - set: {lr: 3e-3}
    length: {epochs: 30, samples: 6000}
  # Only for known classes: at this rate, the small trained part loses the rare ones among new classes.
  - when: [same_classes]
    set: {lr: 6e-4}
  - frames: [100, 150]
    recipe: dino-few
  - when: [many_classes]
    frames: [100, 150]
    recipe: dino-rare
  # On a CPU, each view costs one pass of the encoder, and each step far more than on a GPU.
  - when: [token_cache]
    set: {views: 2}
    length: {epochs: 6, samples: 2000}
  - when: [token_cache]
    frames: [1000, 2000]
    set: {views: 4}
  - when: [token_cache]
    frames: [100, 150]
    set: {views: 8}
