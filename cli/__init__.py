"""Arguments in, reports out. Each command is a module with `configure(parser)` and `run(args)`."""
