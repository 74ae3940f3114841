"""Settings are resolved into a `Plan`, and the `Trainer` carries it out for a `Task` in a `RunFolder`."""
