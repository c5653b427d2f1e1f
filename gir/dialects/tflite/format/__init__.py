"""How TFLite files spell things."""
