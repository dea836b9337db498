"""`--checkpoint-dir`: saves any script's variables, and gives them back at its next start."""
