"""Records to text, HTML, DOT and pictures."""
