"""Reading and copying the arrays of any library."""
