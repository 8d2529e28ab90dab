"""Where calls run, and the one scheduler above every backend."""
