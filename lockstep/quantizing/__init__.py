"""Saves quantised models, with or without calibration."""
