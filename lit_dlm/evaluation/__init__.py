"""Metrics and the grading of answers."""
