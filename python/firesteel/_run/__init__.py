"""What the extension asks of Python when it loads a program and runs it."""
