"""What to guess, and how much of it is worth checking. `methods.speculation` acts on the answers."""
