import importlib

importlib.import_module("gir.cli.main").main()
