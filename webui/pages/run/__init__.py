"""The Run page, with a module for each of its larger parts."""
