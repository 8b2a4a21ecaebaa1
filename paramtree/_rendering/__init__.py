"""One intermediate form for reports, drawn as text or as HTML."""
