"""The command-line interface: reads tables, calls the library and prints the results."""
