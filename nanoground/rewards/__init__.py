"""Holds the rewards other than the box rewards of utils.py, and the weighted sum of them all."""
