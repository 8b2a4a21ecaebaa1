"""Rules as files, and rules turned around."""
