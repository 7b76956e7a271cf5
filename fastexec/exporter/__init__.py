"""`fastexec.export`: from a function and its examples to the content of a file."""
