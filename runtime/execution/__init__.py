"""Running a plan on the devices: the step's input, its compiled programs, the workers, and memory."""
