"""Local rewrites on neutral operators, one module a subject. They all share one fixed point."""
