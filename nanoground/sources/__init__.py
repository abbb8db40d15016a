"""Reads data sets, with one module for each format. A reader yields `Example`s, and counts its fixes in a `Tally`."""
