"""The decoding and scoring methods. Each is a generator that yields feeds to the scheduler and gets rows back."""
