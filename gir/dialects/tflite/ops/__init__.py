"""TFLite's operators as neutral ones, and back."""
