"""Running a model on problems, grading its answers, and the statistics of the result."""
