"""Folders of frames: where their files lie, how they pair, and which split each is in."""
