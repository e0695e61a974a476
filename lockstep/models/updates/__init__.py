"""Reads what a trainer holds, and makes it ready to be copied into a decoder."""
