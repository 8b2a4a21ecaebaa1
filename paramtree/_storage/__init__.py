"""Where bytes come from: a disk, a server or a zip archive."""
