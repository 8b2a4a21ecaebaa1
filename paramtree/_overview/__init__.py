"""Lists and counts parameters: `overview`, `log_overview` and `count_params`."""
