"""scan_targets(): finding the samples whose targets a loss would refuse."""
