"""The interactive explorer. Python turns a run into JSON, and the ES modules in web/ draw it."""
