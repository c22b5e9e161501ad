"""The methods of `Workspace` beyond starting and following runs, one subject a file."""
