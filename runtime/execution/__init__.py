"""Running steps on devices: their input, compiled programs, workers and memory."""
