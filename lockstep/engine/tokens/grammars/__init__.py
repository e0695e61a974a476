"""Constrained output. llguidance says which tokens may come next, so importing `masks` needs an extra."""
