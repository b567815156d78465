"""The report files that a failing process leaves, and `cudadbg report`."""
