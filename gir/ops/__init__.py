"""The neutral operators: what nodes mean, whatever their format. One module a family."""
