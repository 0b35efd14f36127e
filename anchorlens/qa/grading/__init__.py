"""Whether a response gives a gold answer. `grades.py` lists the steps and the file of each."""
