"""The TFLite dialect."""
