"""Each kind of work as an expert would write it without anchorlens."""
