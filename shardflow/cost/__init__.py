"""What a program costs on a chip: time for its collectives and its products."""
