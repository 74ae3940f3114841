"""Weights into other runtimes: one module for each, and one check for all."""
