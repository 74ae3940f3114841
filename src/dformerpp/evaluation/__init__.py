"""Scoring weights on a dataset: metrics, protocols and the report."""
