"""LoRA adapters: fitting one to a decoder, and the memory that holds the loaded ones."""
