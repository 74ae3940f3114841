"""Frames, depth, labels and dataset folders: every user file is read, and every fault in it named, here."""
