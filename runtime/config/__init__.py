"""Engine options and sampling settings, each declared once."""
