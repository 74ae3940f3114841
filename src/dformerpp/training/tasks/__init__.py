"""The three things that a run can learn. Each brings its data, model, loss and validation."""
