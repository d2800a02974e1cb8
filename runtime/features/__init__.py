"""What the loop calls beyond plain generation: speculation, grammars, beams and probes."""
