"""The operators' commands, such as retry, pause, erase and export, and their HTTP routes."""
