"""Files: the container that everything is saved in, what `mg.save` puts into it, and other programs' formats."""
