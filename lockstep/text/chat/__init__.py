"""Conversations: how they become a prompt, and how the model's reply becomes a message."""
