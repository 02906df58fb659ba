"""Starting, reading and ending the CLI. All code that depends on the OS is here."""
