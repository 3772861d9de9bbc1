"""Reads each step's data from a loader, so that a step has the same samples in any view."""
