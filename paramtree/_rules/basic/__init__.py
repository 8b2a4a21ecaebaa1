"""The rules that rename, reshape, cut and join leaves."""
